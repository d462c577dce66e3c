"""Reads which mesh axes a collective spans, from the ways in which XLA writes its groups."""

import math
import re
from collections.abc import Mapping

import numpy as np

_IOTA = r"\[([0-9,]+)\](?:T\(([0-9,]+)\))?"


def axes_spanned(attributes: str, mesh: Mapping[str, int]) -> list[str]:
    """Return the mesh axes along which the devices of one group differ.

    >>> mesh = {"replica": 2, "data": 4, "model": 2}
    >>> axes_spanned("replica_groups={{0,8},{1,9}}", mesh)
    ['replica']
    >>> axes_spanned("replica_groups=[4,4]<=[8,2]T(1,0)", mesh)
    ['data']
    >>> axes_spanned("replica_groups=mesh['a'=2,'b'=8], device_ids=([8,2]T(1,0)) {'b'}", mesh)
    ['replica', 'data']
    """
    groups = _groups(attributes, math.prod(mesh.values()))
    places = np.unravel_index(groups, list(mesh.values()))
    return [name for name, at in zip(mesh, places, strict=True) if np.ptp(at, axis=1).any()]


def _groups(attributes: str, devices: int) -> np.ndarray:
    """Return a row of device numbers for each group. With no groups given, all make one."""
    if found := re.search(r"(?:replica_groups|target_pairs)=\{(\{[0-9,{}]+\})\}", attributes):
        return np.array([_numbers(row) for row in found[1].split("},{")])
    if found := re.search(rf"replica_groups=\[([0-9,]+)\]<={_IOTA}", attributes):
        return _iota(found[2], found[3]).reshape(_numbers(found[1]))
    own = rf"replica_groups=mesh\[(.*?)\](?:, device_ids=\((?:{_IOTA}|([0-9,]+))\))? \{{(.*?)\}}"
    if not (found := re.search(own, attributes)):
        return np.arange(devices)[None]
    sizes = {name: int(size) for name, size in re.findall(r"'(\w+)'=([0-9]+)", found[1])}
    listed = np.array(_numbers(found[4])) if found[4] else np.arange(devices)
    grid = (_iota(found[2], found[3]) if found[2] else listed).reshape(list(sizes.values()))
    # 'a':(2)4 is a part of an axis: of size 4, after a part of size 2.
    parts = dict.fromkeys(sizes, (1, 1)) | {
        name: (int(before or 1), int(size or sizes[name]))
        for name, before, size in re.findall(r"'(\w+)'(?::\(([0-9]+)\)([0-9]+))?", found[5])
    }
    shape = [n for name, (a, b) in parts.items() for n in (a, b, sizes[name] // (a * b))]
    used = range(1, len(shape), 3)
    members = np.moveaxis(grid.reshape(shape), used, range(-len(used), 0))
    return members.reshape(-1, math.prod(shape[1::3]))


def _iota(shape: str, order: str | None) -> np.ndarray:
    sizes = _numbers(shape)
    counted = np.arange(math.prod(sizes)).reshape(sizes)
    return counted.transpose(_numbers(order)) if order else counted


def _numbers(text: str) -> list[int]:
    return list(map(int, re.findall(r"[0-9]+", text)))
