"""The cipher suites, by their numbers and names in IANA's registry."""

from typing import Literal, NamedTuple

from cryptography.hazmat.primitives import hashes

Mode = Literal["GCM", "CCM", "CHACHA20", "CBC"]


class Suite(NamedTuple):
    name: str
    # None if h2scope cannot decrypt it.
    mode: Mode | None
    key_size: int = 0
    tag_size: int = 16
    # For deriving keys, and for a CBC record's MAC.
    hash: hashes.HashAlgorithm = hashes.SHA256()
    mac: hashes.HashAlgorithm = hashes.SHA1()


# For each way to protect records, its number with each way to agree on a key. TLS 1.3 has none of those in its names.
_EXCHANGES = ("", "RSA", "DHE_RSA", "ECDHE_RSA", "ECDHE_ECDSA", "PSK", "DHE_PSK", "ECDHE_PSK", "RSA_PSK")
_NUMBERS = {
    "AES_128_GCM_SHA256":       (0x1301, 0x009C, 0x009E, 0xC02F, 0xC02B, 0x00A8, 0x00AA, 0xD001, 0x00AC),
    "AES_256_GCM_SHA384":       (0x1302, 0x009D, 0x009F, 0xC030, 0xC02C, 0x00A9, 0x00AB, 0xD002, 0x00AD),
    "CHACHA20_POLY1305_SHA256": (0x1303, 0,      0xCCAA, 0xCCA8, 0xCCA9, 0xCCAB, 0xCCAD, 0xCCAC, 0xCCAE),
    "AES_128_CCM_SHA256":       (0x1304,),
    "AES_128_CCM_8_SHA256":     (0x1305,),
    "AES_128_CCM":              (0,      0xC09C, 0xC09E, 0,      0xC0AC, 0xC0A4, 0xC0A6),
    "AES_256_CCM":              (0,      0xC09D, 0xC09F, 0,      0xC0AD, 0xC0A5, 0xC0A7),
    "AES_128_CCM_8":            (0,      0xC0A0, 0xC0A2, 0,      0xC0AE, 0xC0A8),
    "AES_256_CCM_8":            (0,      0xC0A1, 0xC0A3, 0,      0xC0AF, 0xC0A9),
    "AES_128_CBC_SHA":          (0,      0x002F, 0x0033, 0xC013, 0xC009, 0x008C, 0x0090, 0xC035, 0x0094),
    "AES_256_CBC_SHA":          (0,      0x0035, 0x0039, 0xC014, 0xC00A, 0x008D, 0x0091, 0xC036, 0x0095),
    "AES_128_CBC_SHA256":       (0,      0x003C, 0x0067, 0xC027, 0xC023, 0x00AE, 0x00B2, 0xC037, 0x00B6),
    "AES_256_CBC_SHA256":       (0,      0x003D, 0x006B),
    "AES_256_CBC_SHA384":       (0,      0,      0,      0xC028, 0xC024, 0x00AF, 0x00B3, 0xC038, 0x00B7),
    # These are only named.
    "NULL_SHA":                 (0,      0x0002, 0,      0xC010, 0xC006),
    "RC4_128_SHA":              (0,      0x0005, 0,      0xC011, 0xC007),
    "3DES_EDE_CBC_SHA":         (0,      0x000A, 0x0016, 0xC012, 0xC008),
    "ARIA_128_GCM_SHA256":      (0,      0xC050, 0xC052, 0xC060, 0xC05C),
    "ARIA_256_GCM_SHA384":      (0,      0xC051, 0xC053, 0xC061, 0xC05D),
    "CAMELLIA_128_CBC_SHA256":  (0,      0x00BA, 0x00BE, 0xC076, 0xC072),
    "CAMELLIA_256_CBC_SHA384":  (0,      0,      0,      0xC077, 0xC073),
}  # fmt: skip
_MODES: tuple[Mode, ...] = ("GCM", "CCM", "CHACHA20", "CBC")


def _suite(exchange: str, protection: str) -> Suite:
    name, words = f"TLS_{exchange}_WITH_{protection}" if exchange else f"TLS_{protection}", protection.split("_")
    if words[0] not in ("AES", "CHACHA20"):
        return Suite(name, None)
    digest = hashes.SHA384() if "SHA384" in words else hashes.SHA256()
    mode = next(mode for mode in _MODES if mode in words)
    key_size, tag_size = 16 if "128" in words else 32, 8 if "8" in words else 16
    return Suite(name, mode, key_size, tag_size, digest, hashes.SHA1() if "SHA" in words else digest)


SUITES = {
    number: _suite(exchange, protection)
    for protection, numbers in _NUMBERS.items()
    for exchange, number in zip(_EXCHANGES, numbers, strict=False)
    if number
}
# The suites of TLS 1.3 whose records tell their own sequence number, by the size of their secrets.
GCM_BY_SECRET_SIZE = {32: SUITES[0x1301], 48: SUITES[0x1302]}


def suite_of(number: int) -> Suite:
    return SUITES.get(number) or Suite(f"0x{number:04X}", None)
