"""Chats as they are served: each answer is trained on after the prompt that the saved chat template gives for it."""
