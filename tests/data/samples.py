"""Model-written rows."""


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def tool(name, **properties):
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object", "properties": properties}}}


CHAT = [turn("user", "a b"), turn("assistant", "c d")]
# What Arrow's structs can't hold: one key with two types, two orders of keys, and keys that only some rows have.
TOOL_ROWS = [
    {"messages": CHAT, "tools": None},
    {
        "messages": [
            turn("user", "e"),
            turn("assistant", "", tool_calls=[call("f", x=1, y=0.3), call("g")]),
            turn("tool", "h", name="f"),
            turn("assistant", "i"),
        ],
        "tools": [tool("f", x={"type": "integer"}, y={"type": "number", "default": 0.7}), tool("g")],
    },
    {
        "messages": [turn("user", "j"), turn("assistant", "k", tool_calls=[call("l", y=["é"], x="007")])],
        "tools": [tool("l", y={"type": "array"}, x={"type": "string"})],
    },
]
