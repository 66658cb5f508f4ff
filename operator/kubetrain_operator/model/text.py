"""Durations and texts as they appear in status."""


def format_duration(seconds: float) -> str:
    """The two largest units, as kubectl shows an age: 12s, 3m5s, 2h10m, 4d1h."""
    whole = round(seconds)
    for large, size, small, step in (("d", 86400, "h", 3600), ("h", 3600, "m", 60), ("m", 60, "s", 1)):
        if whole >= size:
            rest = whole % size // step
            return f"{whole // size}{large}" + (f"{rest}{small}" if rest else "")
    return f"{whole}s"


def clip(text: str, limit: int) -> str:
    """Valid Unicode of at most `limit` bytes. The middle goes: a traceback says most at its ends."""
    data = text.encode(errors="replace")
    if len(data) <= limit:
        return data.decode()
    half = (limit - 5) // 2
    return f"{data[:half].decode(errors='ignore')} ... {data[-half:].decode(errors='ignore')}"
