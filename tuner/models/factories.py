"""`code/NAME`: the model that the function `build_model` of a user's file returns.

The file's source travels in the `BackboneSpec`, to workers and into the exported model. It is
executed only in a process that trains with it, or if the user sets `TRUST_VARIABLE`.
"""

import os
import tempfile
from pathlib import Path
from types import ModuleType

from pydantic import ValidationError
from torch import nn

from tuner.config import plugins
from tuner.core.input_spec import BackboneSpec
from tuner.errors import BadInput, prefix_errors
from tuner.hashing import compute_digest

TRUST_VARIABLE = "OOD_TUNER_TRUST_CODE"

# By the digest of their sources.
_trusted_modules: dict[str, ModuleType] = {}


def describe_model(path: Path, image_size: int | None) -> BackboneSpec:
    """Execute the file, and read its optional constants `IMAGE_SIZE`, `MEAN` and `STD`."""
    with prefix_errors(f"code: {path}"):
        module, sources = plugins.execute_code_file(path)
        constants = vars(module)
        if not callable(constants.get("build_model")):
            raise BadInput("defines no function build_model(shape), which model.name requires.")
        if ("MEAN" in constants) != ("STD" in constants):
            raise BadInput("defines only one of MEAN and STD. Define both, or neither.")
        try:
            backbone = BackboneSpec(
                image_size=image_size or constants.get("IMAGE_SIZE"),
                mean=constants.get("MEAN"),
                std=constants.get("STD"),
                sources=sources,
            )
        except ValidationError as error:
            details = error.errors()[0]
            raise BadInput(f"{str(details['loc'][0]).upper()}: {details['msg']}.") from None
    _trusted_modules[compute_digest(sources)] = module
    return backbone


def trust_code(backbone: BackboneSpec | None) -> None:
    """Execute the sources of `backbone`, if it has any that this process has not executed."""
    if not backbone or not backbone.sources:
        return
    digest = compute_digest(backbone.sources)
    if digest in _trusted_modules:
        return
    with tempfile.TemporaryDirectory() as directory:
        paths = [Path(directory, name) for name in backbone.sources]
        for path, source in zip(paths, backbone.sources.values(), strict=True):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(source, encoding="utf-8")
        _trusted_modules[digest], _ = plugins.execute_code_file(paths[0])


def create_model(backbone: BackboneSpec, stored_shape: tuple[int, ...]) -> nn.Module:
    if os.environ.get(TRUST_VARIABLE) == "1":
        trust_code(backbone)
    module = _trusted_modules.get(compute_digest(backbone.sources))
    if not module:
        raise BadInput(
            f"this model is built by Python code that it contains ({', '.join(backbone.sources)}). "
            f"If you trust its author, set {TRUST_VARIABLE}=1 to execute that code."
        )
    model = module.build_model(backbone.get_input_shape(stored_shape))
    if not isinstance(model, nn.Module):
        raise BadInput(f"build_model returned {type(model).__name__}. Return a torch.nn.Module.")
    return model
