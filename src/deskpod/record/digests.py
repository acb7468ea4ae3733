"""Hashes content: programs, data and the files that a record keeps.

Hosts compare by digest, so that no array and no program has to leave its process.
"""

import hashlib

try:
    from xxhash import xxh3_128_hexdigest as _fast_hash
except ImportError:  # a `-- command` may run in an environment that has only JAX
    _fast_hash = None  # type: ignore[assignment]


def _sha(content: bytes | memoryview) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def digest(content: bytes | memoryview) -> str:
    return _sha(content) if _fast_hash is None else _fast_hash(content)


def is_digest_of(name: str, content: bytes) -> bool:
    """Whether any host would give this content that name."""
    return name == digest(content) or name == _sha(content)
