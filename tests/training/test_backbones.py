"""timm models, users' models and local weights: loading, errors, and fine-tuning. No Ray."""

import fractions

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import yaml
from backbone_helpers import FACTORY_SOURCE, load_backbone_study, write_factory
from torch.nn import functional as F

from tuner.config.model import Model
from tuner.config.study import Study
from tuner.core.input_spec import BackboneSpec, InputSpec
from tuner.data.loaders import DeviceData, Normalizer
from tuner.device import Device
from tuner.errors import BadInput, Unfinished
from tuner.execution.preparation import prepare_inputs
from tuner.models import dropout, factories, pretrained, registry
from tuner.models.backbone import InputAdapter
from tuner.training.checkpoint import Checkpoint
from tuner.training.trainer import Trainer

CPU = Device.select("fp32", gpu=False)
FINE_TUNING = {"epochs": 2, "lr": 1e-3, "optimizer": "adamw", "warmup": 0.25}


def create_trainer(workspace, **changes):
    study = load_backbone_study(workspace, **changes)
    recipe = study.create_recipe("contreg", study.get_published_values("contreg"))
    return Trainer(recipe, DeviceData(prepare_inputs(study)[0], CPU))


def create_builtin_network(name, class_count=4):
    classes = list("abcdefghij"[:class_count])
    spec = InputSpec(shape=(8, 8, 3), classes=classes, mean=[0] * 3, std=[1] * 3)
    return registry.build_network(Model(name=name), spec)


def create_study(model, **sections):
    data = {"in_distribution": "cifar10", "outliers": "cifar100"}
    return Study(name="study", data=data, model=model, objectives=["contreg"], **sections)


def test_training_defaults_depend_on_the_mode_and_explicit_values_win():
    scratch = create_study({"name": "timm/resnet18", "pretrained": False}).training
    assert scratch == create_study({}).training
    assert scratch.optimizer == "sgd"
    fine_tuning = create_study({"name": "timm/resnet18"}, training={"epochs": 3}).training
    assert (fine_tuning.epochs, fine_tuning.optimizer) == (3, "adamw")
    assert 0 < fine_tuning.backbone_lr_scale < 1
    frozen = create_study({"name": "timm/resnet18", "freeze": True}).training
    assert (frozen.optimizer, frozen.backbone_lr_scale) == ("adamw", 1)


@pytest.mark.parametrize(
    "model", [{}, {"name": "timm/resnet18"}, {"name": "timm/resnet18", "pretrained": False}]
)
def test_yaml_keeps_values_that_differ_from_the_defaults_of_their_mode(model):
    study = create_study(model, training={"optimizer": "sgd", "warmup": 0, "cutout": 0.5})
    assert Study.model_validate(yaml.safe_load(study.to_yaml())) == study


@pytest.mark.parametrize(
    ("changes", "expected_message"),
    [
        ({"model": {"name": "resnet50"}}, "unknown network 'resnet50'.*timm/NAME"),
        ({"model": {"name": "timm/local-dir:models"}}, "unknown network"),
        ({"model": {"name": "timm/resnett18"}}, "Did you mean 'timm/resnet18'"),
        ({"model": {"name": "timm/resnet18.a9"}}, "tag 'a9'.*timm/resnet18.a1_in1k"),
        ({"model": {"name": "code/encoder"}}, "needs the file encoder.py"),
        ({"model": {"pretrained": True}}, "mlp-32 has no published weights"),
        ({"model": {"freeze": True}}, "would keep random weights"),
        ({"model": {"head_width": 0}}, "only to a frozen backbone"),
        ({"model": {"weights": "missing.pt"}}, "model.weights: .*missing.pt does not exist"),
        (
            {"model": {"name": "timm/resnet18", "freeze": True}, "training": {"cutout": 0.5}},
            "training.cutout: has no effect with model.freeze",
        ),
        (
            {"model": {"name": "timm/resnet18", "freeze": True}, "objectives": ["csi"]},
            "csi transforms images",
        ),
        ({"model": {"name": "timm/resnet18"}, "objectives": ["jem"]}, "without BatchNorm"),
        (
            {"model": {"name": "timm/test_vit", "pretrained": False}, "data": {"image_size": 8}},
            r"timm/test_vit: fails on inputs of shape \(3, 8, 8\)",
        ),
    ],
)
def test_invalid_models_are_refused(workspace, changes, expected_message):
    with pytest.raises(BadInput, match=expected_message):
        prepare_inputs(load_backbone_study(workspace, **changes))


def test_failed_download_names_the_repository_and_the_alternative(workspace, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(workspace.directory / "hub"))
    study = load_backbone_study(workspace, model={"name": "timm/test_resnet"})
    with pytest.raises(Unfinished, match="download .* timm/test_resnet.r160_in1k.*model.weights"):
        prepare_inputs(study)


@pytest.mark.parametrize(
    ("old", "new", "expected_message"),
    [
        ("def build_model", "def build", "defines no function build_model"),
        ("return Encoder(shape)", "return Encoder", "build_model returned type"),
        ("return Encoder(shape)", "return Encoder()", "fails on inputs .* with TypeError"),
        (".flatten(1)", "", r"returns \(2, 48, 1, 1\) for 2 inputs"),
        ("MEAN, STD =", "MEAN, _ =", "only one of MEAN and STD"),
        ("IMAGE_SIZE = 12", "IMAGE_SIZE = (12, 12)", "IMAGE_SIZE: .*integer"),
    ],
)
def test_invalid_factories_are_refused(workspace, old, new, expected_message):
    keys = write_factory(workspace.directory, FACTORY_SOURCE.replace(old, new))
    with pytest.raises(BadInput, match=expected_message):
        prepare_inputs(load_backbone_study(workspace, **keys))


def test_stored_factory_is_executed_only_with_consent(workspace, monkeypatch):
    study = load_backbone_study(workspace, **write_factory(workspace.directory))
    spec = prepare_inputs(study)[0].spec
    monkeypatch.setattr(factories, "_trusted_modules", {})
    for name in "encoder.py", "widths.py":
        (workspace.directory / name).unlink()
    with pytest.raises(BadInput, match=r"encoder.py, widths.py.*OOD_TUNER_TRUST_CODE=1"):
        registry.build_network(study.model, spec)
    monkeypatch.setenv("OOD_TUNER_TRUST_CODE", "1")
    assert registry.build_network(study.model, spec)(torch.zeros(2, 3, 8, 8)).shape == (2, 4)


@pytest.mark.parametrize("shape", [(8, 8, 3), (8, 8, 1), (8, 12, 3), (16, 16, 3)])
def test_backbone_gets_its_own_size_and_normalization(shape):
    backbone = BackboneSpec(image_size=16, mean=[0.4, 0.5, 0.6], std=[0.2, 0.25, 0.3])
    statistics = {"mean": [90, 100, 110][: shape[2]], "std": [40, 50, 60][: shape[2]]}
    spec = InputSpec(shape=shape, classes=["a", "b"], backbone=backbone, **statistics)
    rows = torch.randint(256, (2, *shape), dtype=torch.uint8)
    actual = InputAdapter(spec, backbone)(Normalizer(spec, CPU)(rows))

    margin = (shape[1] - shape[0]) // 2
    pixels = rows[:, :, margin : margin + shape[0]].permute(0, 3, 1, 2) / 255
    mean, std = (torch.tensor(values).view(3, 1, 1) for values in (backbone.mean, backbone.std))
    expected = (F.interpolate(pixels, 16, mode="bicubic") - mean) / std
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "image_size"),
    [
        ("test_convnext", 32),
        ("mobilenetv3_small_050", 32),
        ("deit_tiny_distilled_patch16_224", 32),
        ("levit_128s", 64),
    ],
)
def test_timm_families_take_a_training_step(workspace, name, image_size):
    trainer = create_trainer(
        workspace,
        model={"name": f"timm/{name}", "pretrained": False},
        data={"image_size": image_size},
        training={"batch_size": 2},
    )
    trainer.step.start_epoch(seed=0)
    trainer.step.run(0, 0.1)
    assert trainer.step.loss_sum.isfinite()
    gradients = [state["momentum_buffer"] for state in trainer.step.optimizer.state.values()]
    assert sum(bool(gradient.any()) for gradient in gradients) > 2


def test_resnet18_has_the_published_size_and_openood_parameter_names():
    network = create_builtin_network("resnet18-32x32", class_count=10)
    assert sum(weight.numel() for weight in network.parameters()) == 11_173_962
    names = network.body.state_dict().keys()
    assert {"conv1.weight", "layer1.1.bn2.bias", "layer4.0.shortcut.1.running_var"} <= names


@pytest.mark.parametrize("layout", ["exported", "training_script"])
def test_trial_starts_from_local_weights_and_their_classifier(workspace, layout):
    source = create_builtin_network("wrn-10-1")
    if layout == "exported":
        path = workspace.directory / "weights.safetensors"
        state = {name: value.contiguous() for name, value in source.state_dict().items()}
        safetensors.torch.save_file(state, path)
    else:
        path = workspace.directory / "best.ckpt"
        state = source.body.state_dict(prefix="module.")
        state |= source.head.state_dict(prefix="module.fc.")
        torch.save({"epoch": 7, "state_dict": state}, path)
    trainer = create_trainer(workspace, model={"name": "wrn-10-1", "weights": path.name})
    torch.testing.assert_close(trainer.network.state_dict(), source.state_dict(), atol=0, rtol=0)


def test_vit_checkpoint_is_adapted_to_the_image_size_as_timm_does(workspace):
    path = workspace.directory / "vit.pt"
    torch.save(timm.create_model("test_vit").state_dict(), path)
    model = {"name": "timm/test_vit", "weights": path.name}
    trainer = create_trainer(workspace, model=model, data={"image_size": 32})
    expected = timm.create_model(
        "test_vit", True, num_classes=0, img_size=32, pretrained_cfg_overlay={"file": path}
    )
    torch.testing.assert_close(trainer.network.body.model.state_dict(), expected.state_dict())


@pytest.mark.parametrize(
    ("create_content", "expected_message"),
    [
        (lambda: create_builtin_network("wrn-10-2").state_dict(), r"has shape \(32, 16, 3, 3\)"),
        (lambda: create_builtin_network("wrn-16-1").state_dict(), "the model has no '"),
        (lambda: {"fc.weight": torch.zeros(4, 64)}, r"it lacks '0.weight' and \d+ more"),
        (lambda: {"ratio": fractions.Fraction(1, 2)}, "could execute code"),
        (lambda: [torch.zeros(1)], "holds a list"),
    ],
)
def test_weights_that_do_not_fit_are_refused(workspace, create_content, expected_message):
    torch.save(create_content(), workspace.directory / "other.pt")
    study = load_backbone_study(workspace, model={"name": "wrn-10-1", "weights": "other.pt"})
    with pytest.raises(BadInput, match=f"model.weights: .*other.pt: .*{expected_message}"):
        prepare_inputs(study)


@pytest.mark.parametrize("filename", ["truncated.pt", "truncated.safetensors"])
def test_damaged_weights_are_refused(workspace, filename):
    (workspace.directory / filename).write_bytes(b"PK\x03\x04")
    with pytest.raises(BadInput, match="cannot be read"):
        prepare_inputs(load_backbone_study(workspace, model={"weights": filename}))


def test_fingerprint_follows_the_content_of_weights_and_not_their_path(workspace):
    def compute_fingerprint(filename, seed):
        torch.manual_seed(seed)
        path = workspace.directory / filename
        safetensors.torch.save_file(create_builtin_network("mlp-32").state_dict(), path)
        study = load_backbone_study(workspace, model={"weights": filename})
        return prepare_inputs(study)[0].fingerprint

    fingerprint = compute_fingerprint("a.safetensors", seed=0)
    assert compute_fingerprint("b.safetensors", seed=0) == fingerprint
    assert compute_fingerprint("a.safetensors", seed=1) != fingerprint


def test_mc_dropout_uses_functional_dropout_and_keeps_batch_norm_frozen(workspace):
    trainer = create_trainer(workspace, **write_factory(workspace.directory))
    statistics = trainer.network.body.model.norm.running_mean.clone()
    assert trainer.predictor.has_dropout
    prediction = trainer.predictor.predict_with_dropout(trainer.data.validation_inputs)
    assert prediction.scores["mutual_information"].min() > 1e-4
    assert torch.equal(trainer.network.body.model.norm.running_mean, statistics)

    keys = write_factory(workspace.directory, FACTORY_SOURCE.replace("0.2, self", "0.0, self"))
    assert not dropout.has_dropout(create_trainer(workspace, **keys).network)


def test_first_adamw_step_is_scaled_by_the_warmup_and_the_backbone_scale(workspace):
    trainer = create_trainer(workspace, training=FINE_TUNING | {"backbone_lr_scale": 0.1})
    biases = trainer.network.body[1].bias, trainer.network.head.bias
    initial_biases = [bias.detach().clone() for bias in biases]
    trainer.step.start_epoch(seed=0)
    trainer.step.run(0, 0.125)
    # Adam's first step moves a weight by the learning rate, and biases have no weight decay.
    steps = [
        (new - old).abs().max().item() for new, old in zip(biases, initial_biases, strict=True)
    ]
    np.testing.assert_allclose(steps, [0.5e-4, 0.5e-3], rtol=1e-3)


def test_fine_tuning_resumes_exactly(workspace):
    changes = write_factory(workspace.directory)
    changes["training"] = FINE_TUNING | {"backbone_lr_scale": 0.1}
    uninterrupted, resumed = (create_trainer(workspace, **changes) for _ in range(2))
    uninterrupted.run_epoch()
    resumed.restore_checkpoint(
        Checkpoint.deserialize(uninterrupted.create_checkpoint().serialize())
    )
    uninterrupted.run_epoch()
    resumed.run_epoch()
    assert resumed.history[-1].loss == uninterrupted.history[-1].loss


def test_fingerprint_follows_the_weights_that_a_frozen_factory_reads(workspace):
    path = workspace.directory / "bias.txt"
    path.write_text("0")
    loading = f"""model = Encoder(shape)
    nn.init.constant_(model.project.bias, float(open({str(path)!r}).read()))
    return model"""
    source = FACTORY_SOURCE.replace("return Encoder(shape)", loading)
    study = load_backbone_study(workspace, **write_factory(workspace.directory, source))
    spec = prepare_inputs(study)[0].spec
    frozen_model = study.model.model_copy(update={"freeze": True})

    def compute_fingerprint(bias):
        path.write_text(str(bias))
        return pretrained.load_model(frozen_model, spec, print).fingerprint

    assert compute_fingerprint(1) == compute_fingerprint(1) != compute_fingerprint(2)
