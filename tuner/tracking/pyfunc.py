"""An exported model as an MLflow pyfunc model. Every MLmodel file names this module's path."""

import base64
import json
import os
import warnings
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml

from tuner.errors import BadInput

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

# `mlflow models serve` sets this variable in its server process.
SERVER_VARIABLE = "__pyfunc_model_path__"
REQUIREMENTS_HEADER = "# Also install ood-tuner, from its source. Do not install it by name.\n"


def write_mlmodel(model_directory: Path) -> None:
    """Add MLflow's files to `model_directory`, which has an exported model under `data/`."""
    import numpy as np
    from mlflow import pyfunc
    from mlflow.models import Model, ModelSignature
    from mlflow.types import ColSpec, Schema, TensorSpec

    metadata = json.loads((model_directory / "data" / "detector.json").read_bytes())
    shape = (metadata["inputs"].get("images") or metadata["inputs"])["shape"]
    dtype = np.dtype(np.uint8 if len(shape) == 3 else np.float64)
    outputs: list[ColSpec | TensorSpec] = [
        ColSpec("string", "class", required=False),
        ColSpec("double", "ood_score"),
        ColSpec("string", "verdict"),
    ]
    signature = ModelSignature(Schema([TensorSpec(dtype, (-1, *shape))]), Schema(outputs))
    model = Model(signature=signature)
    pyfunc.add_to_model(model, loader_module=__name__, data="data")
    # This key tells MLflow that the model validates its own inputs. MLflow would otherwise refuse
    # paths and other image sizes, and its server would truncate float pixels to the uint8 above.
    content = model.to_dict() | {"is_signature_from_type_hint": True}
    (model_directory / "MLmodel").write_text(yaml.safe_dump(content), encoding="utf-8")
    torch_version = version("torch").partition("+")[0]
    requirements = f"{REQUIREMENTS_HEADER}torch=={torch_version}\n"
    (model_directory / "requirements.txt").write_text(requirements, encoding="utf-8")


class PyfuncModel:
    def __init__(self, data_directory: Path) -> None:
        from tuner.evaluation.exported_model import ExportedModel

        self._model = ExportedModel(data_directory)
        self._is_served = SERVER_VARIABLE in os.environ
        if self._model.missing_threshold_message:
            warnings.warn(self._model.missing_threshold_message, stacklevel=1)

    def predict(self, inputs: Any, params: dict[str, Any] | None = None) -> "pd.DataFrame":
        """Return one row per input. docs/models.md lists the forms that `inputs` can take."""
        from mlflow import MlflowException

        try:
            rows = self._convert_inputs(inputs)
        except BadInput as error:
            if self._is_served:
                # The server sends the client the message of no other exception class.
                raise MlflowException.invalid_parameter_value(str(error)) from None
            raise
        return self._model.predict(rows).to_dataframe()

    def _convert_inputs(self, inputs: Any) -> "np.ndarray":
        from tuner.evaluation import model_inputs

        spec = self._model.metadata.inputs.source
        if self._is_served and len(spec.shape) == 3:
            images = model_inputs.split_images(inputs, spec)
            # A client's string is never a path, which would give it access to the server's files.
            images = [_decode_base64(item) if isinstance(item, str) else item for item in images]
            return model_inputs.convert_images(images, spec)
        return model_inputs.convert_inputs(inputs, spec)


def _decode_base64(text: str) -> bytes:
    try:
        return base64.b64decode("".join(text.split()), validate=True)
    except ValueError:
        raise BadInput(
            "inputs: a string must be an image file in base64. The server reads no paths."
        ) from None


def _load_pyfunc(data_path: str) -> PyfuncModel:
    """The entry point that MLflow calls."""
    return PyfuncModel(Path(data_path))
