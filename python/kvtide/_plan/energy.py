"""A model of the energy to read one coordinate from non-volatile memory, at head size 128."""

import dataclasses

# In picojoules; see docs/calibration.md.
_SENSE, _LOOK_UP, _MULTIPLY_ADD, _SRAM_BIT = 0.067, 0.02, 0.2, 0.1
_CODE_BITS = 4
# For each coordinate: table look-ups, multiply-adds and bits of metadata.
_FORMATS = {"nvm4": (1, 1 / 128, 16 / 128), "KIVI": (0, 1, 1.0), "KVQuant": (1, 1, 0.284)}


@dataclasses.dataclass(frozen=True)
class Energy:
    """The ratios are to nvm4."""

    format: str
    picojoules: float
    ratio: float
    ratio_without_multiply_add: float
    metadata_share: float


def _picojoules(name: str, multiply_add: float) -> float:
    look_ups, multiply_adds, bits = _FORMATS[name]
    return _SENSE + look_ups * _LOOK_UP + multiply_adds * multiply_add + bits * _SRAM_BIT


def read_energy() -> list[Energy]:
    return [
        Energy(
            name,
            _picojoules(name, _MULTIPLY_ADD),
            _picojoules(name, _MULTIPLY_ADD) / _picojoules("nvm4", _MULTIPLY_ADD),
            _picojoules(name, 0) / _picojoules("nvm4", 0),
            bits / _CODE_BITS,
        )
        for name, (_, _, bits) in _FORMATS.items()
    ]
