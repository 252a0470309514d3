"""Every architecture of transformers that generates text, and the class that its auto class loads.

One is named for its `model_type`. Where a type has a second class, such as a multimodal model
beside its text model, that one is named for the class.
"""

from typing import NamedTuple

from transformers.models.auto import modeling_auto

_MAPPINGS = (
    "CAUSAL_LM",
    "IMAGE_TEXT_TO_TEXT",
    "MULTIMODAL_LM",
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
)


class Architecture(NamedTuple):
    model_type: str
    class_name: str


def _architectures():
    found = {}
    for mapping in _MAPPINGS:
        for entry in getattr(modeling_auto, f"MODEL_FOR_{mapping}_MAPPING_NAMES").items():
            if (entry := Architecture(*entry)) not in found.values():
                found[entry.class_name if entry.model_type in found else entry.model_type] = entry
    return dict(sorted(found.items(), key=lambda item: item[0].lower()))


ARCHITECTURES = _architectures()
CAUSAL = sorted(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
