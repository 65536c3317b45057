"""Hypothesis strategies that spoil a valid input a little, so that it gets deep into its parser."""

import base64
import copy
import json
import math
import os
import re
import zlib

from hypothesis import HealthCheck, seed, settings
from hypothesis import strategies as st

SCALE = float(os.environ.get("PARSER_FUZZ_SCALE", "1"))
SEED = int(os.environ.get("PARSER_FUZZ_SEED", "0"))
NUMBERS = [
    0, 1, 2, 3, -1, -2, 16, 17, 255, 256, 4097, 2**20, 2**31, 2**40, 2**40 + 1, 2**62, 2**63,
    -(2**63), 2**64, 10**30, 10**400, 0.0, 1.0, 0.5, -1.5, 1e-320, 1e308, math.inf, math.nan,
]  # fmt: skip
TEXTS = [
    "",
    " ",
    "0",
    "nan",
    "-inf",
    "1e999",
    "\0",
    "\ud800",
    "é\n",
    "x" * 2000,
    "{}",
    "[]",
    "null",
]
DTYPES = ["float16", "float64", "int8", "uint8", "int64", "bool", "index"]
ODD = [*NUMBERS, *TEXTS, None, True, False, [], [[]], [None], [0], [0, 0], {}, {"": 0}]
_TOKEN = re.compile(r"\w+(?:\.\d*)?|->|\S")


def examples(count):
    """The same inputs on every run with one seed."""
    chosen = settings(
        max_examples=math.ceil(count * SCALE),
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    return lambda test: seed(SEED)(chosen(test))


def places(data):
    """The container and the key of every value."""
    keys = data if isinstance(data, dict) else range(len(data)) if isinstance(data, list) else ()
    for key in keys:
        yield data, key
        yield from places(data[key])


def _spoiled_bytes(rng, raw, count):
    raw = bytearray(raw)
    for _ in range(count):
        at, length = rng.randint(0, len(raw)), rng.choice([0, 1, 1, 1, 4, 30, len(raw)])
        other = rng.randint(0, len(raw))
        raw[at : at + length] = rng.choice([
            b"", rng.randbytes(min(length, 8) or 1), raw[other : other + length],
            bytes([rng.choice(b'0123456789-.,:"\\[]{}e\0\xff')]),
        ])  # fmt: skip
    return bytes(raw)


def _spoiled_array(rng, text):
    """With a checksum that is right."""
    try:
        raw = bytearray(zlib.decompress(base64.b64decode(text)))
    except (ValueError, zlib.error):
        return text
    at = rng.randrange(0, len(raw) + 1, 4)
    new = rng.choice([b"\xff\xff\xff\x7f", b"\0\0\0\x80", b"\xff\xff\x7f\x7f", rng.randbytes(4)])
    count = rng.choice([1, 1, 2, len(raw)])
    size = len(raw)
    raw[at : at + 4 * count] = new * count
    return base64.b64encode(zlib.compress(raw[: rng.choice([size, size, size, at])])).decode()


def _spoil(rng, data):
    spots = list(places(data))
    if not spots:
        return
    holder, key = rng.choice(spots)
    old, move = holder[key], rng.random()
    if isinstance(old, str) and old.startswith('{"') and move < 0.8:
        try:
            inner = json.loads(old)
        except ValueError:
            return
        _spoil(rng, inner)
        holder[key] = json.dumps(inner)
    elif key == "zlib" and isinstance(old, str) and move < 0.8:
        holder[key] = _spoiled_array(rng, old)
    elif type(old) is int and move < 0.4:
        holder[key] = rng.choice([old + 1, old - 1, -old, 2 * old, *NUMBERS[:16]])
    elif move < 0.65:  # a value of the same type from elsewhere, which is often a legal one
        alike = [each[at] for each, at in spots if type(each[at]) is type(old)]
        holder[key] = copy.deepcopy(rng.choice(alike))
    elif move < 0.72:
        del holder[key]
    elif move < 0.8 and isinstance(holder, list):
        holder.insert(rng.randint(0, len(holder)), copy.deepcopy(old))
    elif move < 0.85 and isinstance(holder, list):
        holder.insert(rng.randrange(len(holder)), holder.pop(key))
    elif move < 0.83:
        holder[rng.choice(["body", "scan", "factor", "self", "x"])] = copy.deepcopy(old)
    else:
        holder[key] = copy.deepcopy(rng.choice(ODD))


def _roles(data, role=()):
    """Each value's container and key, with what it shares with those that play the same part."""
    if isinstance(data, dict | list):
        for key in data if isinstance(data, dict) else range(len(data)):
            inner = (*role, key if isinstance(data, dict) else None)
            yield data, key, (inner, key if isinstance(data[key], str) else None, type(data[key]))
            yield from _roles(data[key], inner)


def _bend(rng, data):
    """Changes that often leave it valid, and so test what is done with it afterwards."""
    spots, move = list(_roles(data)), rng.random()
    leaves = [each for each in spots if each[2][2] in (int, str)]
    if not leaves:
        return
    holder, key, role = rng.choice(leaves)
    old = holder[key]
    alike = [each[at] for each, at, other in leaves if other == role]
    if move < 0.35:  # an extent, a type or a name, wherever it stands
        new = rng.choice(NUMBERS[:16] if type(old) is int else [*TEXTS, *DTYPES, *alike])
        for each, at, other in leaves:
            if each[at] == old and (type(old) is str or other[0][:3] == role[0][:3] or old > 4):
                each[at] = new
    elif move < 0.7:
        holder[key] = rng.choice([*alike, *(NUMBERS[:16] if type(old) is int else [])])
    elif rows := [e[at] for e, at, r in spots if len(r[0]) == 1 and r[2] is list and e[at]]:
        row = rng.choice(rows)  # of steps, say
        moved = [copy.deepcopy(rng.choice(row))] * rng.choice([0, 1, 1, 3])
        del row[rng.choice([slice(rng.randrange(len(row)), None), rng.randrange(len(row))])]
        at = rng.randint(0, len(row))
        row[at:at] = moved


def spoiled_json(rng, sample):
    """Bytes: mostly JSON with a few values changed, and else with a few bytes changed."""
    data = copy.deepcopy(sample)
    if rng.random() < 0.12:
        return _spoiled_bytes(rng, json.dumps(data).encode(), rng.randint(1, 3))
    change = rng.choice([_spoil, _bend])
    for _ in range(rng.choice([1, 1, 1, 2, 3, 6])):
        change(rng, data)
    return json.dumps(data).encode()


def spoiled_file(rng, raw):
    """Its length is mostly kept, as pages and checksums want."""
    if rng.random() < 0.3:
        return _spoiled_bytes(rng, raw, rng.randint(1, 3))
    raw = bytearray(raw)
    used = [at for at, byte in enumerate(raw) if byte]
    for _ in range(rng.choice([1, 2, 8])):
        raw[rng.choice(used if rng.random() < 0.8 else range(100))] = rng.randrange(256)
    return bytes(raw)


def spoiled_call(rng, text, words):
    tokens = _TOKEN.findall(re.sub("'.*'", "SPEC", text))
    spec = list("".join(re.findall("'.*'", text)))
    for _ in range(rng.choice([1, 1, 2, 4])):
        if spec and rng.random() < 0.5:
            spec[rng.randrange(len(spec))] = rng.choice([*"abijkZ,.é ", "->", "", "ii"])
            continue
        at, move = rng.randrange(len(tokens)), rng.random()
        numbers = [n for n, token in enumerate(tokens) if token[:1].isdigit()]
        if numbers and move < 0.5:
            tokens[rng.choice(numbers)] = str(rng.choice(NUMBERS[:15]))
        elif move < 0.6:
            tokens[-1] = f", dtype={rng.choice(DTYPES)})"
        elif tokens[at][:1].isdigit():
            tokens[at] = rng.choice([*map(str, NUMBERS), "()", "(1, 2)", "true", "0x" + "f" * 1500])
        else:
            tokens[at] = rng.choice([*words, *tokens, *TEXTS, *"()[]=,-*:.#'\\"])
    return " ".join(tokens).replace("SPEC", "".join(spec))


dice = st.randoms(use_true_random=True)
