"""The exported model, through `score`, `mlflow.pyfunc` and `mlflow models serve`."""

import base64
import csv
import inspect
import io
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import mlflow.pyfunc
import numpy as np
import pandas as pd
import pytest
import requests
import torch
from helpers import CliWorkspace, wait_until, write_image_directory
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as array_strategies
from PIL import Image
from torch import nn
from training_helpers import register_objective

from objectives import Outputs
from objectives.contreg import ContReg
from tuner import api
from tuner.config.loader import load_study
from tuner.data.loaders import DeviceData
from tuner.data.splits import prepare_data
from tuner.device import Device
from tuner.errors import BadInput
from tuner.evaluation.evaluator import evaluate_on_test_sets
from tuner.evaluation.model_export import check_exportable
from tuner.tracking.pyfunc import write_mlmodel
from tuner.training.trainer import Trainer

property_settings = settings(max_examples=10, derandomize=True, deadline=None, database=None)


def create_recipe(workspace, objective_class=None, **changes):
    study = load_study(workspace.write_study(objectives=["contreg"], **changes))
    recipe = study.create_recipe("contreg", study.get_published_values("contreg"))
    if objective_class:
        recipe = recipe.model_copy(update={"objective": register_objective(objective_class)})
    return recipe, *prepare_data(study)


def train_and_export(workspace, objective_class=None, **changes):
    """Return the model's directory. `scores.npz` and `metrics.json` are beside it."""
    recipe, data, test = create_recipe(workspace, objective_class, **changes)
    trainer = Trainer(recipe, DeviceData(data, Device.select(recipe.training.precision)))
    while not trainer.is_finished:
        trainer.run_epoch()
    evaluation = evaluate_on_test_sets(trainer, test)
    (workspace.directory / "model/data").mkdir(parents=True)
    for name, content in evaluation.files.items():
        (workspace.directory / name).write_bytes(content)
    (workspace.directory / "metrics.json").write_text(json.dumps(evaluation.metrics))
    write_mlmodel(workspace.directory / "model")
    return workspace.directory / "model"


def load_model(model_directory):
    return mlflow.pyfunc.load_model(model_directory, suppress_warnings=True)


def encode_png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory, data_directory):
    return train_and_export(CliWorkspace(tmp_path_factory.mktemp("exported"), data_directory))


@pytest.fixture(scope="module")
def model(model_directory):
    return load_model(model_directory)


@pytest.fixture(scope="module", params=["auto", "fp32"])
def convolutional_directory(request, tmp_path_factory, data_directory):
    workspace = CliWorkspace(tmp_path_factory.mktemp("convolutional"), data_directory)
    training = {"epochs": 1, "precision": request.param}
    return train_and_export(workspace, model={"name": "wrn-10-1", "dropout": 0}, training=training)


@pytest.fixture(scope="module")
def convolutional_model(convolutional_directory):
    return load_model(convolutional_directory)


@pytest.fixture(scope="module")
def images(data_directory):
    return np.load(data_directory / "inside.npz")["x_test"]


def test_model_reproduces_the_scores_of_its_run(model, model_directory, images):
    stored = np.load(model_directory.parent / "scores.npz")
    predictions = model.predict(images)
    assert list(predictions["ood_score"]) == pytest.approx(stored["id/entropy"], abs=1e-3)
    assert list(predictions["class"]) == list(stored["predicted"].astype(str))
    enlarged = images[:10].repeat(3, 1).repeat(3, 2)
    assert list(model.predict(enlarged)["class"]) == ["0"] * 10


def test_threshold_is_calibrated_on_the_test_images(model_directory):
    metadata = json.loads((model_directory / "data/detector.json").read_bytes())
    id_scores = np.load(model_directory.parent / "scores.npz")["id/entropy"]
    assert metadata["calibration_count"] == len(id_scores) == 240
    assert metadata["threshold"] == np.sort(id_scores)[229 - 1]  # 229 = ⌈241 × 0.95⌉


def test_evaluation_counts_the_test_sets_and_balances_accuracy(workspace):
    arrays = dict(np.load(workspace.data_directory / "inside.npz"))
    # Sixty images of class 0, and five of class 1 with the label 2.
    arrays["x_test"], arrays["y_test"] = arrays["x_test"][:65], np.repeat([0, 2], [60, 5])
    np.savez(workspace.directory / "imbalanced.npz", **arrays)
    train_and_export(workspace, data={"in_distribution": "./imbalanced.npz"})
    metrics = json.loads((workspace.directory / "metrics.json").read_bytes())
    assert (metrics["test_count"], metrics["test_count/unseen"]) == (65, 240)
    assert metrics["test_accuracy"] == pytest.approx(60 / 65, abs=0.05)
    assert metrics["test_balanced_accuracy"] == pytest.approx(0.5, abs=0.05)


def test_too_few_test_images_give_no_verdict_and_the_reason(workspace, images):
    arrays = dict(np.load(workspace.data_directory / "inside.npz"))
    arrays["x_test"], arrays["y_test"] = arrays["x_test"][::14], arrays["y_test"][::14]
    np.savez(workspace.directory / "few.npz", **arrays)
    directory = train_and_export(workspace, data={"in_distribution": "./few.npz"})
    write_image_directory(workspace.directory / "new", images[:2])
    scores = api.score(directory, workspace.directory / "new")
    assert [(row["class"], row["verdict"]) for row in scores.rows] == [("0", "unknown")] * 2
    assert "needs 19 in-distribution test inputs, and its study had 18" in scores.summary
    with pytest.warns(UserWarning, match="gives no verdicts"):
        assert list(load_model(directory).predict(images[0])["verdict"]) == ["unknown"]


def test_every_form_of_one_image_gets_the_same_single_row(model, images, tmp_path):
    image, path = images[0], tmp_path / "one.png"
    path.write_bytes(encode_png(image))
    expected = model.predict(images[:1])
    forms = [
        *(image, image / 255, image.tolist(), [image], torch.from_numpy(image)),
        *(image.transpose(2, 0, 1)[None], Image.fromarray(image), [Image.fromarray(image)]),
        *(path, str(path), [str(path)], pd.DataFrame({"path": [str(path)]}), path.read_bytes()),
    ]
    for form in forms:
        pd.testing.assert_frame_equal(model.predict(form), expected, check_exact=True)
    assert len(model.predict(image[..., 0])) == 1
    assert len(model.predict(image.repeat(5, 0))) == 1
    assert len(model.predict(images[:5, ..., 0])) == 5


@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda images: (images / 255 - 0.48) / 0.25, "image 0: .*from -"),
        (lambda images: np.where(images > 250, np.nan, images / 255), "NaN"),
        (lambda images: images[0].transpose(2, 0, 1), "one C×H×W image or three grayscale"),
        (lambda images: images.reshape(len(images), -1), "240 flattened images"),
        (lambda images: images[:0], "empty"),
        (lambda images: [], "empty"),
        (lambda images: [[[1, 2], [3]]], "unequal lengths"),
        (lambda images: [images[0], b"text"], "image 1: the file is not a readable image"),
    ],
)
def test_invalid_or_ambiguous_inputs_are_refused(model, images, transform, message):
    with pytest.raises(BadInput, match=message):
        model.predict(transform(images))


def create_image_strategy(dtype, maximum):
    elements = array_strategies.from_dtype(np.dtype(dtype), min_value=0, max_value=maximum)
    return array_strategies.arrays(dtype, (8, 8, 3), elements=elements)


@property_settings
@given(data=st.data(), dtype=st.sampled_from([np.uint8, np.int64, np.float32]))
def test_array_result_is_independent_of_its_batch(convolutional_model, data, dtype):
    maxima = [1] if dtype == np.float32 else [1, 3, 255]
    image_strategy = st.one_of([create_image_strategy(dtype, maximum) for maximum in maxima])
    distinct_images = data.draw(st.lists(image_strategy, min_size=2, max_size=3))
    repeat_count = data.draw(st.sampled_from([1, 7, 70]))
    batch = np.stack(distinct_images * repeat_count)
    expected = pd.concat(map(convolutional_model.predict, distinct_images), ignore_index=True)
    actual = convolutional_model.predict(batch)
    assert actual.to_dict("records") == expected.to_dict("records") * repeat_count


def test_nested_lists_are_converted_separately(model, images):
    binary, floats = (images[0] > 127).astype(int).tolist(), (images[1] / 255).tolist()
    assert model.predict([binary, floats])[:1].equals(model.predict([binary]))


@settings(property_settings, max_examples=6)
@given(maxima=st.lists(st.sampled_from([1, 255, 1000, 4095, 65535]), min_size=2, max_size=4))
def test_file_result_is_independent_of_its_batch(model_directory, tmp_path_factory, maxima):
    directory = tmp_path_factory.mktemp("files")
    for index, maximum in enumerate(maxima):
        dtype = np.uint8 if maximum <= 255 else np.uint16
        pixels = np.random.default_rng(index).integers(maximum, size=(9, 9), endpoint=True)
        (directory / f"{index}.png").write_bytes(encode_png(pixels.astype(dtype)))
    expected = [api.score(model_directory, path).rows[0] for path in sorted(directory.iterdir())]
    assert api.score(model_directory, directory).rows == expected


def test_extreme_features_are_never_in_distribution(workspace):
    data = {"in_distribution": "gaussians", "outliers": "gaussians-uniform"}
    data["test_ood"] = ["gaussians-ood"]
    model = load_model(train_and_export(workspace, data=data, training={"epochs": 2}))
    points = [[6, 0], [1e6, 0], [0, -1e20], [3e38, 3e38], [-3e38, 0]]
    predictions = model.predict(points)
    assert list(predictions["verdict"]) == ["id", "ood", "ood", "ood", "ood"]
    assert list(predictions["class"][1:]) == [None] * 4
    json.dumps(predictions.to_dict("records"), allow_nan=False)
    assert model.predict(points[0]).equals(predictions[:1])
    for value in 1e39, np.inf, np.nan:
        with pytest.raises(BadInput, match="float32 range|NaN or infinite"):
            model.predict([[value, 0]])


def test_score_gives_every_file_a_row(model_directory, images, tmp_path):
    Image.fromarray(images[0]).save(tmp_path / "a.tga")
    (tmp_path / "b.jpg").write_text("not an image")
    Image.fromarray(images[1]).save(tmp_path / "c.tif", append_images=[Image.fromarray(images[2])])
    (tmp_path / "d.png").symlink_to(tmp_path / "unmounted.png")
    (tmp_path / "e.txt").write_text("notes")
    (tmp_path / ".DS_Store").touch()
    scores = api.score(model_directory, [tmp_path, tmp_path / "c.tif"])
    assert [(Path(row["image"]).name, row["class"], row["verdict"]) for row in scores.rows] == [
        ("a.tga", "0", "id"),
        ("b.jpg", None, "unreadable"),
        ("c.tif", "0", "id"),
        ("d.png", None, "unreadable"),
        ("e.txt", None, "skipped"),
    ]
    assert [Path(message.split()[0]).name for message in scores.unreadable] == ["b.jpg", "d.png"]
    assert scores.summary.startswith("0 of 2 are OOD: entropy above ")
    assert "Unreadable: 2. Skipped" in scores.summary
    assert scores.summary.endswith("first frame only: 1.")


def test_format_1_model_keeps_its_confidence_scale(model_directory, images, tmp_path):
    directory = shutil.copytree(model_directory, tmp_path / "model")
    metadata_path = directory / "data/detector.json"
    metadata = json.loads(metadata_path.read_bytes())
    del metadata["calibration_count"], metadata["negative_slope"]
    log_odds = np.load(model_directory.parent / "scores.npz")["id/confidence"]
    expected_scores = -1 / (1 + np.exp(log_odds))
    metadata |= {"format": 1, "score": "confidence", "threshold": expected_scores.mean()}
    metadata_path.write_text(json.dumps(metadata))
    predictions = load_model(directory).predict(images)
    assert list(predictions["ood_score"]) == pytest.approx(expected_scores, abs=1e-3)
    is_ood = predictions["ood_score"] > metadata["threshold"]
    assert list(predictions["verdict"] == "ood") == list(is_ood)
    assert 0 < is_ood.mean() < 1


class NewBody(ContReg):
    def equip(self, model, problem):
        model.body = nn.Sequential(nn.Flatten(), nn.Linear(192, model.head.in_features))


class NewActivation(ContReg):
    def equip(self, model, problem):
        model.body[2] = nn.GELU()


class ExtraLayer(ContReg):
    def equip(self, model, problem):
        model.body.append(nn.BatchNorm1d(model.head.in_features))


class NewHead(ContReg):
    def equip(self, model, problem):
        model.head = nn.Linear(model.head.in_features, model.head.out_features + 1)


@pytest.mark.parametrize("objective_class", [NewBody, NewActivation, ExtraLayer, NewHead])
def test_equip_that_changes_the_network_is_refused_before_training(workspace, objective_class):
    recipe, data, _ = create_recipe(workspace, objective_class)
    with pytest.raises(BadInput, match="'equip' changes model.body or model.head"):
        check_exportable(recipe, data.spec, [])


def test_search_refuses_a_replaced_body_before_any_trial(workspace):
    (workspace.directory / "new_body.py").write_text(
        "from torch import nn\nfrom objectives.contreg import ContReg\n"
        + inspect.getsource(NewBody)
    )
    path = workspace.write_study(code=["new_body.py"], objectives=["new_body"])
    with pytest.raises(BadInput, match="new_body: 'equip' changes model.body"):
        api.search(path, store=workspace.store)
    assert not list(workspace.store.rglob("checkpoint*"))


def test_objective_with_its_own_predict_may_change_the_network(workspace):
    class OwnPredict(NewBody):
        def predict(self, model, inputs):
            return Outputs(model(inputs))

    recipe, data, _ = create_recipe(workspace, OwnPredict)
    check_exportable(recipe, data.spec, [])
    with pytest.raises(BadInput, match="never runs a user's code"):
        load_model(train_and_export(workspace, OwnPredict, training={"epochs": 1}))


def test_user_objective_with_extra_layers_and_leaky_relu_loads(workspace, images):
    class Leaky(ContReg):
        negative_slope = 0.3

        def equip(self, model, problem):
            model.body.append(nn.Dropout(0.1))
            return nn.Linear(model.head.in_features, 2)

    recipe, data, _ = create_recipe(workspace, Leaky)
    check_exportable(recipe, data.spec, [])
    model = load_model(train_and_export(workspace, Leaky, training={"epochs": 1}))
    expected = np.load(workspace.directory / "scores.npz")["id/entropy"]
    assert list(model.predict(images)["ood_score"]) == pytest.approx(expected, abs=1e-3)


def test_network_that_changes_during_training_is_refused_at_load(workspace):
    class LateActivation(ContReg):
        def finish(self, model, refresh):
            model.body[2] = nn.GELU()

    with pytest.raises(BadInput, match="changes the network"):
        load_model(train_and_export(workspace, LateActivation, training={"epochs": 1}))


@pytest.fixture
def winner_run_id(completed_search):
    runs = api.results("patterns", store=completed_search.store)
    return runs[runs["winner"] & (runs["objective"] == "contreg")]["run_id"].item()


def test_score_command_writes_all_rows_and_fails_for_an_unreadable_file(
    completed_search, winner_run_id, images, tmp_path
):
    unseen_images = np.load(completed_search.data_directory / "unseen.npz")["x_test"]
    write_image_directory(tmp_path, np.concatenate([images[:10], unseen_images[:10]]))
    (tmp_path / "broken.jpg").write_text("not an image")
    result = completed_search.run("score", winner_run_id, tmp_path, status=2)
    rows = list(csv.DictReader(io.StringIO(result.stdout)))
    verdicts = [row["verdict"] for row in rows]
    assert [row["class"] for row in rows[:10]] == ["0"] * 10
    assert verdicts[:10].count("id") >= 8
    assert verdicts[10:20].count("ood") >= 6
    assert verdicts[20:] == ["unreadable"]
    assert "broken.jpg" in result.stderr


def test_mlflow_loads_a_model_by_run_id(completed_search, winner_run_id, images):
    mlflow.set_tracking_uri(f"sqlite:///{completed_search.store / 'mlflow.db'}")
    try:
        model = load_model(f"runs:/{winner_run_id}/model")
    finally:
        mlflow.set_tracking_uri(None)
    assert list(model.predict(images[:10])["class"]) == ["0"] * 10
    assert model.metadata.get_input_schema().inputs[0].shape == (-1, 8, 8, 3)
    assert model.metadata.get_output_schema().input_names() == ["class", "ood_score", "verdict"]


def test_missing_model_is_explained(completed_search, images, tmp_path):
    write_image_directory(tmp_path, images[:1])
    (search,) = completed_search.get_runs("search", "contreg")
    for name in "0" * 32, search.info.run_id, tmp_path:
        with pytest.raises(BadInput, match="Give"):
            api.score(name, tmp_path, store=completed_search.store)


@pytest.fixture
def server_url(model_directory):
    """The command of docs/models.md, on a free port."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    command = ["mlflow", "models", "serve", "-m", model_directory, "--env-manager", "local"]
    search_path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    process = subprocess.Popen(
        [*command, "--port", str(port)],
        cwd=model_directory.parent,
        env=os.environ | {"PATH": search_path},
        start_new_session=True,
    )

    def is_listening():
        assert process.poll() is None
        with socket.socket() as client:
            return client.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_until(is_listening)
        yield f"http://127.0.0.1:{port}/invocations"
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def test_mlflow_serves_the_model(server_url, model, images, tmp_path):
    def post(inputs):
        with requests.Session() as session:
            session.trust_env = False  # No proxy.
            return session.post(server_url, json={"inputs": inputs}, timeout=60)

    expected = [pytest.approx(row) for row in model.predict(images[:2]).to_dict("records")]
    encoded_files = [base64.b64encode(encode_png(image)).decode() for image in images[:2]]
    for inputs in images[:2].tolist(), (images[:2] / 255).tolist(), encoded_files:
        assert post(inputs).json()["predictions"] == expected

    path = tmp_path / "private.png"
    path.write_bytes(encode_png(images[0]))
    response = post([str(path)])
    assert response.status_code == 400
    assert "The server reads no paths" in response.json()["message"]
