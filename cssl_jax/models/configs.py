"""What timm's and transformers' `config.json` says of a model's computation.

One rule covers every field: it is honoured, or it cannot change the features, or it has its usual
value. Otherwise the model is refused, and the field named.
"""

import re
from collections.abc import Mapping
from typing import Any, get_type_hints

import pydantic

from cssl_jax.errors import UserError, printable
from cssl_jax.models.base import Keys, Settings
from cssl_jax.models.registry import FAMILIES

SUPPORTED = "Choose a model that docs/encoder.md lists, such as facebook/dinov2-small."
# In any family: notes, the choice of outputs, options of training, and those for generating text,
# which transformers used to write into every config.
_HARMLESS = (
    "_.*|architectures|model_type|.*_version|(torch_)?dtype|id2label|label2id|num_labels"
    "|problem_type|finetuning_task|attn_implementation|chunk_size_feed_forward|use_cache"
    "|return_dict.*|output_(attentions|hidden_states|scores)|out_(features|indices)|stage_names"
    "|num_classes|in_chans|num_channels|image_size|(dynamic_|strict_)?img_size"
    "|.*drop.*|initializer_.*|weight_init|fix_init|gradient_checkpointing"
    "|.*_penalty|max_length|num_beam.*|num_return_sequences|temperature|top_[kp]|typical_p"
    "|tie_word_embeddings|.*_token_id"
)
_OUR_WORDS = {"token": "class_token", "avg": "mean", "swish": "silu"}
_OUR_WORDS |= dict.fromkeys(("gelu_pytorch_tanh", "gelu_new"), "gelu_tanh")


def encoder_keys(config: Mapping[str, Any]) -> Keys:
    """The keys `encoder.*` that the config states or implies, and the tensors do not show."""
    if "architecture" in config:
        field, given = "architecture", config.get("model_args") or {}
    elif "model_type" in config:
        field = "model_type"
        given = config.get("vision_config_dict") or config.get("vision_config", config)
    else:
        return {}
    architecture = config[field]
    family = next((f for f in FAMILIES if re.fullmatch(f.architectures, architecture)), None)
    if family is None:
        raise refusal(field, architecture)
    stated = {name: value for name, value in given.items() if value is not None}
    fields, honoured = family.with_defaults(architecture, stated), family.honoured_fields
    known = "|".join([_HARMLESS, family.harmless_fields, *honoured])
    require_usual(fields, known, family.fixed_fields)
    keys, types = {}, get_type_hints(Settings, include_extras=True)
    for name in filter(honoured.get, fields):  # Of two names for one key, the stated is the later.
        value, key = _OUR_WORDS.get(str(fields[name]), fields[name]), honoured[name]
        try:
            keys[key] = pydantic.TypeAdapter(types[key]).validate_python(value)
        except pydantic.ValidationError:
            raise refusal(name, fields[name]) from None
    return keys


def require_usual(fields: Mapping[str, Any], known: str, usual: Mapping[str, Any]) -> None:
    """A field that `known` does not match must have its `usual` value, or else be off or empty."""
    for name, value in fields.items():
        if name in usual and value != usual[name]:
            raise refusal(name, value)
        if value and name not in usual and not re.fullmatch(known, name):
            own = "If that field is only a note, remove it in a copy of the model's folder."
            raise UserError(f"{refusal(name, value)} {own}")


def refusal(name: str, value: Any) -> UserError:
    field = printable(f"{name} is {value!s:.80}" if value != "" else f"{name} is empty")
    return UserError(
        f"cssl-jax cannot reproduce this model's features, since its {field}.\n{SUPPORTED}"
    )
