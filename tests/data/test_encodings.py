"""A file that is not UTF-8 is read right, or its encoding is asked for. The sentences are model-written."""

import json
import subprocess
import sys

import pytest

from robust_trainer import DataError
from robust_trainer.data import files

FRENCH = ["Où est la gare ?", "À côté de l’église, après le marché.", "Votre commande a été expédiée, à 12 €."]
GERMAN = ["Welche Größe hat das Paket?", "Es kommt spätestens übermorgen.", "Natürlich, „sehr groß“ für 12 €."]
ENGLISH = ["Where’s my order?", "It’s on its way – thanks for waiting.", "He said “hello”, and I don’t know why."]
POLISH = ["Mieszkam w małym domu nad rzeką.", "Zamówienie zostało wysłane.", "Dziękuję, życzę miłego dnia."]
RUSSIAN = ["Где мой заказ?", "Заказ был отправлен вчера.", "Спасибо за помощь."]
JAPANESE = ["注文を確認しました。", "商品は明日発送します。", "少々お待ちください。"]
PLAIN = "The customer wrote to us about the order that was sent last week, and asked for news of it."


def sheet(texts):
    return "prompt;completion\r\n" + "".join(f"{text};{text}\r\n" for text in texts)


def answers(rows):
    return [row["completion"] for row in rows]


@pytest.mark.parametrize(
    "texts, encoding",
    [
        (FRENCH, "cp1252"),
        (GERMAN, "cp1252"),
        (ENGLISH, "cp1252"),
        (POLISH, "cp1250"),
        (RUSSIAN, "cp1251"),
        (JAPANESE, "cp932"),
    ],
)
def test_what_excel_saves_reads_clean(load, caplog, texts, encoding):
    assert answers(load(sheet(texts * 20).encode(encoding), "data.csv")) == texts * 20
    assert "It is not UTF-8, and was read as" in caplog.text


@pytest.mark.parametrize(
    "texts, encoding",
    [
        ([f"{PLAIN} {word} {PLAIN}" for word in " ".join(POLISH).split()], "cp1250"),
        ([f"{PLAIN} {word} {PLAIN}" for word in " ".join(RUSSIAN).split()], "cp1251"),
        (FRENCH * 20, "mac_roman"),
        (["Un café"], "mac_roman"),
    ],
)
def test_an_encoding_that_is_in_doubt_is_asked_for(load, texts, encoding):
    content = sheet(texts).encode(encoding)
    with pytest.raises(DataError, match="can't be told for sure.*encoding="):
        load(content, "data.csv")
    assert answers(load(content, "data.csv", encoding=encoding)) == texts


@pytest.mark.parametrize(
    "text, encoding",
    [
        ("Привет, мир", "cp1251"),
        ("こんにちは世界", "cp932"),
        ("你好，世界", "gb18030"),
        ("안녕하세요", "cp949"),
        ("Był mały błąd", "cp1250"),
    ],
)
def test_a_few_words_are_read_right_or_asked_about(load, text, encoding):
    content = f"text\nplain\n{text}\n".encode(encoding)
    assert load(content, "data.csv", encoding=encoding)[1] == {"text": text}
    try:
        assert load(content, "data.csv")[1] == {"text": text}
    except DataError as error:
        assert "encoding=" in str(error)


@pytest.mark.parametrize("damage", [b"\xe9", b"\xf0\x9f\x98"])
@pytest.mark.parametrize("at", [0, 299])
@pytest.mark.parametrize("texts", [GERMAN * 100, ["café", *[PLAIN] * 299]], ids=["German", "one accent"])
def test_damage_in_utf8_costs_only_its_row(load, rejected, texts, at, damage):
    lines = [json.dumps({"text": text}, ensure_ascii=False).encode() + b"\n" for text in texts]
    lines.insert(at, b'{"text": "caf' + damage + b'"}\n')
    assert [row["text"] for row in load(b"".join(lines))] == texts
    assert [row["line"] for row in rejected()] == [at + 1]


def test_utf8_that_was_joined_to_a_code_page_is_not_garbled(load, monkeypatch):
    monkeypatch.setattr(files, "_CHUNK_BYTES", 1000)
    with pytest.raises(DataError, match="Welche Größe.* reads as UTF-8 and other lines don't"):
        load(sheet(GERMAN * 50).encode("cp1252") + sheet(GERMAN).encode(), "data.csv")


@pytest.mark.versioned
def test_requests_takes_the_installed_chardet_without_a_warning():
    done = subprocess.run([sys.executable, "-W", "error", "-c", "import chardet, requests"], capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
