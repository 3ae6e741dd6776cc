"""Says what a file is when it is not what its name promises."""

POINTER = "a Git LFS pointer: its content was never downloaded. Run `git lfs pull`"
WEB_PAGE = "a web page that was saved in place of the file. Download it again"
EMPTY = "empty: it was cut off, as by an interrupted download. Download or copy it again"
ZEROS = "only zeros at its start, as after an interrupted download. Download or copy it again"
STAND_INS = (POINTER, WEB_PAGE, EMPTY, ZEROS)  # for a file of any format

SIGNATURES = {
    b"version https://git-lfs": POINTER,
    b"<!": WEB_PAGE,
    b"<html": WEB_PAGE,
    bytes(16): ZEROS,
    b"PK\x03\x04": "a zip archive, such as torch.save writes",
    b"GGUF": "a GGUF file, which ckptflow does not read",
    b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46": "what torch.save wrote before version 1.6",
}
LONGEST = max(map(len, SIGNATURES))


def recognise(start: bytes) -> str | None:
    """Complete the sentence 'The file is ...' from its first bytes."""
    if not start:
        return EMPTY
    return next((meaning for signature, meaning in SIGNATURES.items() if start.startswith(signature)), None)
