"""Says what a file is when it is not what its name promises."""

SIGNATURES = {
    b"version https://git-lfs": "a Git LFS pointer: the weights were never downloaded. Run `git lfs pull`",
    b"<!": "a web page that was saved in place of the file. Download it again",
    b"<html": "a web page that was saved in place of the file. Download it again",
    b"PK\x03\x04": "a zip archive, such as torch.save writes",
    b"GGUF": "a GGUF file",
    b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46": "what torch.save wrote before version 1.6",
}
LONGEST = max(map(len, SIGNATURES))


def recognise(start: bytes) -> str | None:
    """Complete the sentence 'The file is ...' from its first bytes."""
    return next((meaning for signature, meaning in SIGNATURES.items() if start.startswith(signature)), None)
