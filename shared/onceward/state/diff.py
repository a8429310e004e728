"""Edits that turn one encoded value into the next, at a cost close to what changed."""

from collections.abc import Iterable, Iterator

Edit = tuple[int, int, bytes]
"""Offset, bytes to delete, bytes to insert. The offset counts in the buffer as earlier edits left it."""

_ANCHOR = 32  # bytes that must agree before two places count as the same
_NEAR = 256  # the first distance searched for such a place
_TRIES = 2  # places tried for one anchor, as repetitive data has many
_PROBE_COST = 1024  # one search's own cost, in bytes searched
_EFFORT = 16  # bytes searched for each byte of input, before the rest is just replaced


def diff(old: bytes, new: bytes) -> list[Edit]:
    """Edits in order of offset, such that `patch` turns `old` into `new`."""
    if old == new:
        return []
    search = _Search(old, new)
    view = search.view
    edits: list[Edit] = []
    i = j = 0
    while True:
        same = _common(old, i, view, j)
        i, j = i + same, j + same
        to_i, to_j = search.rejoin(i, j)
        back = _common_before(old, to_i, view, to_j, min(to_i - i, to_j - j))
        if to_i - back > i or to_j - back > j:
            edits.append((j, to_i - back - i, new[j : to_j - back]))
        i, j = to_i, to_j
        if i == len(old) and j == len(new):
            return edits


def patch(buffer: bytearray, edits: Iterable[Edit]) -> None:
    """Apply edits in place. Only those that change the length before the end move other bytes."""
    edits = list(edits)
    if sum(length != len(data) for _, length, data in edits) <= 8:
        for offset, length, data in edits:
            if offset + length > len(buffer):
                raise ValueError("the edits were made for other bytes")
            buffer[offset : offset + length] = data
        return
    patched, read = bytearray(), 0  # moving the tail for each of many edits would be quadratic
    for offset, length, data in edits:
        kept = offset - len(patched)
        if kept < 0 or read + kept + length > len(buffer):
            raise ValueError("the edits were made for other bytes")
        patched += buffer[read : read + kept]
        patched += data
        read += kept + length
    buffer[:read] = patched


def _common(old: bytes, i: int, new: memoryview, j: int) -> int:
    """How many bytes agree from these places on. `startswith` compares without copying."""
    most = min(len(old) - i, len(new) - j)
    if old.startswith(new[j : j + most], i):
        return most
    same, step = 0, 64
    while step < most - same and old.startswith(new[j + same : j + same + step], i + same):
        same, step = same + step, step * 4
    step = min(step, most - same)
    while step > 64:
        half = step // 2
        if old.startswith(new[j + same : j + same + half], i + same):
            same, step = same + half, step - half
        else:
            step = half
    unlike = int.from_bytes(old[i + same : i + same + step]) ^ int.from_bytes(new[j + same : j + same + step])
    return same + step - (unlike.bit_length() + 7) // 8


def _common_before(old: bytes, i: int, new: memoryview, j: int, most: int) -> int:
    """How many bytes agree just before these places, up to `most`."""
    if not most or old[i - 1] != new[j - 1]:
        return 0
    if most <= 2 * _NEAR:
        unlike = int.from_bytes(old[i - most : i], "little") ^ int.from_bytes(new[j - most : j], "little")
        return most - (unlike.bit_length() + 7) // 8
    low, high = 1, most
    while low < high:
        middle = (low + high + 1) // 2
        if old.startswith(new[j - middle : j - low], i - middle):
            low = middle
        else:
            high = middle - 1
    return low


class _Search:
    """Finds where two values agree again after a change, within a budget that keeps `diff` linear."""

    def __init__(self, old: bytes, new: bytes) -> None:
        self.old, self.new, self.view = old, new, memoryview(new)
        self.budget = _EFFORT * (len(old) + len(new)) + 64 * _PROBE_COST
        self.wide_searches = 2

    def rejoin(self, i: int, j: int) -> tuple[int, int]:
        """A place at or after (i, j) where they agree, or their ends.

        Messages share boilerplate, so a short match may pair the wrong two. The search widens until a match
        is long beside what it skips. Once that has failed twice, the best match nearby will do.
        """
        old, new = self.old, self.new
        left_old, left_new = len(old) - i, len(new) - j
        best, best_gain = (len(old), len(new)), 0
        if min(left_old, left_new) < 2 * _ANCHOR or max(left_old, left_new) < 2 * _NEAR or self.budget <= 0:
            return best
        # Most changes are to a counter or to a length header, which may grow or shrink a little.
        found = old.find(new[j + 16 : j + 16 + _NEAR], i, i + 32 + _NEAR)
        if found >= 0 and left_new >= 16 + _NEAR:
            self.budget -= _PROBE_COST
            return found, j + 16
        reach = _NEAR
        while self.budget > 0:
            for to_i, to_j in self._candidates(i, j, reach):
                length = _common(old, to_i, self.view, to_j)
                self.budget -= length // 16 + _NEAR
                if length >= max(_NEAR, min(to_i - i, to_j - j), max(to_i - i, to_j - j) // 4):
                    return to_i, to_j
                gain = length - abs((to_i - i) - (to_j - j)) // 64
                if gain > best_gain:
                    best, best_gain = (to_i, to_j), gain
            if best_gain and self.wide_searches <= 0:
                break
            if reach >= max(left_old, left_new):
                self.wide_searches -= 1
                break
            reach *= 4
        return best

    def _candidates(self, i: int, j: int, reach: int) -> Iterator[tuple[int, int]]:
        """What follows in the new bytes may be further on in the old, or the other way round."""
        for share in (13, 5, 2):
            for source, at, target, start in ((self.new, j, self.old, i), (self.old, i, self.new, j)):
                at += min(reach, len(source) - at) // share
                anchor, found = source[at : at + _ANCHOR], start - 1
                self.budget -= min(reach, len(target) - start) + _PROBE_COST
                for _ in range(_TRIES):
                    found = target.find(anchor, found + 1, start + reach)
                    if found < 0:
                        break
                    yield (found, at) if source is self.new else (at, found)
