"""The text that the language-model examples train on."""

import codecs
import unicodedata
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # Before UTF-16's, which it starts with.
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_text(path: Path | None) -> str:
    """A file's text with plain line ends, or the Python reference. Exits if it cannot be read."""
    if path is None:
        paragraphs = (p for name in sorted(topics) for p in topics[name].split("\n\n"))
        return "\n\n".join(dict.fromkeys(paragraphs))  # Repeats would leak into the held-out part.
    try:
        data = path.read_bytes()
    except OSError as error:
        raise SystemExit(f"error: cannot read {path}: {error.strerror}. Check --text.") from None
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        problem = f"byte {error.start} is not valid {error.encoding}"
        raise SystemExit(f"error: cannot read {path}: {problem}. Save it as UTF-8.") from None
    if "\0" in text:
        raise SystemExit(
            f"error: {path} holds NUL bytes, so it is not UTF-8 text. Save it as that."
        )
    if not text.strip():
        raise SystemExit(f"error: {path} is empty. Give --text a file with text in it.")
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def split_tokens(tokens: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
    """Tokens to train on, and every tenth row of `length` tokens, held out."""
    if len(tokens) < 10 * length:
        raise SystemExit(
            f"error: the text is too short, with {len(tokens)} tokens. Give --text a file with at "
            f"least {10 * length}."
        )
    rows = tokens[: len(tokens) // length * length].reshape(-1, length)
    held_out = np.arange(len(rows)) % 10 == 9
    return rows[~held_out].ravel(), rows[held_out]


def sample_batch(tokens: np.ndarray, step: int, rows: int, length: int) -> np.ndarray:
    """The batch for a step. It depends on nothing else, so a resumed run sees the same data."""
    starts = np.random.default_rng(step).integers(0, len(tokens) - length + 1, rows)
    return tokens[starts[:, None] + np.arange(length)]
