"""Loading study files and exported configs: the YAML, `--set`, paths and error messages."""

import time

import pytest
from helpers import SLOW_OBJECTIVE

from search_spaces import list_shipped_studies
from tuner.config.loader import find_configs, load_recipe, load_study
from tuner.errors import BadInput

STUDY = """\
name: mine
data:
  in_distribution: CIFAR-10
  outliers: Fashion_MNIST
objectives:
  contreg:
    λ: {low: -2, high: 0}
    weight_decay: {low: 3e-4, high: 5e-4, log: true}
  contrank:
"""
# YAML's own rules read each of these as a number, a boolean, a date or an operator.
AMBIGUOUS_TEXTS = ["007", "2.50", "1e3", "0x1F", "1_000", "12:30", "no", "On", "2027-01-02", "<<"]


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text(STUDY, encoding="utf-8")
    return path


def get_error_message(path, text, overrides=()):
    path.write_text(text, encoding="utf-8")
    with pytest.raises(BadInput) as caught:
        load_study(path, overrides)
    message = str(caught.value)
    assert message.startswith(f"{path}: ")
    return message.removeprefix(f"{path}: ")


def write_config(path, study, objective="contreg", **changes):
    recipe = study.create_recipe(objective, study.get_published_values(objective))
    recipe = recipe.model_copy(update=changes)
    path.write_text(recipe.to_yaml(), encoding="utf-8")
    return recipe


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_windows_encodings_and_line_endings_load(path, encoding):
    path.write_text(STUDY, encoding=encoding, newline="\r\n")
    study = load_study(path)
    assert study.data.in_distribution.source == "cifar10"
    assert study.data.outliers.source == "fashion-mnist"
    assert study.get_space("contreg")["weight_decay"].low == 3e-4
    assert str(study.get_space("contreg")["lambda"]) == "-2 … 0"


def test_number_is_fixed_and_omitted_parameter_has_its_default_range(path):
    space = load_study(path, ["objectives.contrank.λ₁=1e-2"]).get_space("contrank")
    assert (space["lambda1"].is_fixed, space["lambda1"].low) == (True, 0.01)
    assert str(space["lambda2"]) == "0.002 … 0.2 (log)"


def test_published_values_are_clipped_to_the_range(path):
    published = load_study(path).get_published_values("contrank")
    assert (published["gamma"], published["alpha"]) == (0, 0.9954)


def test_range_without_effect_gets_a_warning(path):
    assert not load_study(path).get_warnings()
    (warning,) = load_study(path, ["objectives.contrank.gamma={low: 0, high: 2}"]).get_warnings()
    assert warning.startswith("objectives.contrank.gamma is 0 … 2: ")


@pytest.mark.parametrize("text", AMBIGUOUS_TEXTS)
def test_names_classes_and_paths_stay_as_typed(path, text):
    (path.parent / text).mkdir()
    overrides = [
        f"name={text}",
        f"data.in_distribution.classes=[{text}, null]",
        f"data.in_distribution.name={text}",
        f"data.outliers={text}",
    ]
    overridden_study = load_study(path, overrides)
    source = f"{{source: cifar10, classes: [{text}, null], name: {text}}}"
    content = STUDY.replace("mine", text).replace("CIFAR-10", source).replace("Fashion_MNIST", text)
    path.write_text(content, encoding="utf-8")
    study = load_study(path)
    assert study == overridden_study
    assert study.name == study.data.in_distribution.name == text
    assert study.data.in_distribution.classes == [text, "null"]
    assert study.data.outliers.source == str(path.parent / text)


def test_override_keeps_a_hash_sign_in_a_path(path):
    for name in "batch", "batch #2":
        (path.parent / name).mkdir()
    assert load_study(path, ["data.outliers=batch #2"]).data.outliers.source.endswith("batch #2")


def test_schema_converts_numbers_and_booleans(path):
    settings = "training: {epochs: 020, lr: 1e-1, mirror: no, warm_start: yes}\ndetectors: true\n"
    path.write_text(STUDY + settings, encoding="utf-8")
    study = load_study(path, ["training.warm_start.lr=.03", "format=1"])
    assert (study.training.epochs, study.training.lr, study.training.mirror) == (20, 0.1, False)
    assert (study.training.warm_start.epochs, study.training.warm_start.lr) == (10, 0.03)
    assert "knn" in study.detectors
    assert load_study(path, ["detectors=All"]).detectors == study.detectors
    study = load_study(path, ["training.warm_start=false", "detectors=false"])
    assert (study.training.warm_start, study.detectors) == (None, None)


def test_override_of_a_merged_anchor_changes_one_key(path):
    objectives = "  ce_l1: &shared {weight_decay: 0.01}\n  cross_entropy: {<<: *shared, lr: 0.2}\n"
    path.write_text(STUDY + objectives, encoding="utf-8")
    study = load_study(path, ["objectives.ce_l1.weight_decay=0.5"])
    assert study.get_space("ce_l1")["weight_decay"].low == 0.5
    assert study.get_space("cross_entropy")["weight_decay"].low == 0.01


@pytest.mark.parametrize(
    ("key", "name"),
    [
        ("in_distribution", "mnist"),
        ("test_ood", "SVHN"),
        ("test_ood", "openood-cifar10"),
        ("corruptions", "generated"),
    ],
)
def test_name_of_a_builtin_set_and_of_a_directory_is_ambiguous(path, key, name):
    builtin_data = load_study(path, [f"data.{key}={name}"]).data
    (path.parent / name).mkdir()
    message = get_error_message(path, STUDY, [f"data.{key}={name}"])
    assert f"Write './{name}' for the path, or 'builtin:{name.lower()}'" in message
    assert load_study(path, [f"data.{key}=builtin:{name.lower()}"]).data == builtin_data
    assert str(path.parent / name) in load_study(path, [f"data.{key}=./{name}"]).to_yaml()


def test_name_in_an_exported_config_is_the_builtin_set_unless_it_is_overridden(path):
    config_path = path.with_name("contreg.yaml")
    write_config(config_path, load_study(path), source_run="0" * 32)
    (path.parent / "cifar10").mkdir()
    assert load_recipe(config_path).data.in_distribution.source == "cifar10"
    with pytest.raises(BadInput, match="ambiguous"):
        load_recipe(config_path, ["data.in_distribution=cifar10"])


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("training.epoch=3", "training: unknown key 'epoch'. Did you mean 'epochs'?"),
        ("serch.trials=3", "unknown key 'serch'. Did you mean 'search'?"),
        ("objectives.contrenk={}", "unknown objective 'contrenk'. Did you mean 'contrank'?"),
        ("objectives.contrank.gama=0", "contrank: unknown parameter 'gama'. Did you mean 'gamma'?"),
        ("objectives.contrank.gamma={low: 0, high: -1}", "gamma: low (0) is above high (-1). Swap"),
        ("objectives.contrank.gamma={low: -1, high: 1, log: true}", "gamma: a log range must be"),
        ("objectives.contrank.gamma=null", "gamma: write one value, a list"),
        ("objectives.contrank.gamma={low: -1}", "gamma.high: missing"),
        ("objectives.contrank.gamma=nan", "finite"),
        ("objectives.contrank.alpha=1.5", "alpha: 1.5 is out of bounds. Make it at most 1."),
        ("data.outliers=missing.npz", "data.outliers: 'missing.npz' is not a known name"),
        ("data.outliers=null", "data: nothing to measure AUROC on"),
        ("model.name=wrn-12-1", "model.name: a WideResNet's depth is 6n + 4"),
        ("training.epochs=0", "training.epochs: invalid value '0'"),
        ("training.epochs=yes", "training.epochs: expected a number"),
        ("search.min_accuracy=90", "search.min_accuracy: invalid value '90'"),
        ("objectives.contrank.lr=0", "lr: 0 is out of bounds"),
        ("data.outliers=~unknown-user/x", "does not exist"),
        ("training.epochs=1:30", "training.epochs: invalid value '1:30'"),
        ("format=2", "Upgrade ood-tuner"),
        ("epochs", "--set epochs: write it as key=value"),
    ],
)
def test_invalid_value_names_the_key_and_the_fix(path, override, expected):
    assert expected in get_error_message(path, STUDY, [override])


def create_alias_chain(length, width):
    lines = [f"{index + 1}: &{index + 1} [{f'*{index},' * width}]" for index in range(length)]
    return "\n".join(["0: &0 x", *lines])


INVALID_YAML = {
    "duplicate key": (STUDY + "name: other\n", "line 10: 'name' is given twice"),
    "tab": (STUDY + "\tsearch: {}\n", "line 10: not valid YAML"),
    "python tag": ("name: !!python/object/apply:os.getcwd []", "not valid YAML"),
    "empty": ("", "contains no settings"),
    "wrong tag": ("name: !!int x", "YAML cannot read"),
    "large file": (STUDY + "#" * 2**20, "over 1 MiB"),
    "deep list": ("name: " + "[" * 50, "line 1: nested more than 20 deep"),
    "recursive alias": ("name: &a [*a]", "nested more than 20 deep"),
    "deep aliases": (create_alias_chain(30, 1), "nested more than 20 deep"),
    "exponential aliases": (create_alias_chain(9, 9), "more than 50,000 values"),
    "long list": ("detectors: [" + "7," * 400_000 + "]", "more than 50,000 values"),
    "long explicit key": (f"? {'k' * 800_000}\n: 1", "longer than 1,024 characters"),
    "long implicit key": (f"{STUDY}{'k' * 800_000}: 1", "line 10: not valid YAML"),
    "long unknown key": (f"{STUDY}{'k' * 1000}: 1", "unknown key 'kkk"),
    "long value": (STUDY.replace("CIFAR-10", "v" * 800_000), "longer than 1,024 characters"),
    "long alias": (f"name: *{'a' * 800_000}", "not valid YAML"),
    "many unknown sets": (
        STUDY.replace("outliers: Fashion_MNIST", f"test_ood: [{'cifar,' * 10_000}]"),
        "data.test_ood.0: 'cifar' is not a known name",
    ),
    "many invalid ranges": (
        STUDY + "".join(f"    p{index}: {{lo: 1}}\n" for index in range(10_000)),
        "unknown key 'lo'",
    ),
}


@pytest.mark.parametrize("case", INVALID_YAML)
def test_invalid_yaml_is_refused_quickly_with_a_short_message(path, case):
    text, expected = INVALID_YAML[case]
    start_time = time.process_time()
    message = get_error_message(path, text)
    assert time.process_time() - start_time < 3
    assert expected in message
    assert len(message) < 500


@pytest.mark.parametrize(
    ("original", "replacement", "expected"),
    [
        ("outliers: ", "outliers:\u00a0", "Line 4, column 12 has the invisible character U+00A0"),
        ("name: ", "name:\u202f", "U+202F NARROW NO-BREAK SPACE"),
        ("  outliers", "\u00a0\u00a0outliers", "U+00A0 NO-BREAK SPACE"),
        ("mine", "mine\u200b", "line 1: 'mine<U+200B ZERO WIDTH SPACE>' begins or ends"),
        ("data:", "\ufeffdata:", "U+FEFF"),
        ("contrank", "cont\u00adrank", "unknown objective 'cont<U+00AD SOFT HYPHEN>rank'"),
        ("low: -2", "low:\u00a0-2", "U+00A0 NO-BREAK SPACE"),
        ("contrank", "\x1bcontrank", "line 9: contains U+001B"),
    ],
)
def test_invisible_character_is_named(path, original, replacement, expected):
    assert expected in get_error_message(path, STUDY.replace(original, replacement))


def test_invisible_character_in_an_override_is_named(path):
    message = get_error_message(path, STUDY, ["training.ep\u200cochs=3"])
    assert "U+200C ZERO WIDTH NON-JOINER" in message


def test_invisible_characters_in_comments_quotes_and_paths_are_kept(path):
    directory = path.parent / "Screenshots 9.41\u202fAM"
    directory.mkdir()
    text = STUDY.replace("mine", '"mine\u3000"  #\u00a0note').replace("CIFAR-10", directory.name)
    path.write_text(text, encoding="utf-8")
    study = load_study(path)
    assert (study.name, study.data.in_distribution.source) == ("mine\u3000", str(directory))
    recipe = write_config(path, study)
    assert load_recipe(path).name == recipe.name


@pytest.mark.parametrize("name", list_shipped_studies())
def test_recipes_of_each_shipped_study_survive_a_round_trip(name, path):
    study = load_study(list_shipped_studies()[name])
    for objective in study.objectives:
        recipe = write_config(path, study, objective)
        assert load_recipe(path) == recipe


def test_config_may_omit_only_parameters_with_a_fallback(path):
    path.with_name("slow.py").write_text(SLOW_OBJECTIVE.replace("high=0)", "high=0, fallback=0)"))
    study = load_study(path, ["code=slow.py", "objectives=[slow, contreg]"])
    parameters = {"lambda": -1.0, "weight_decay": 0.0}
    write_config(path, study, "slow", parameters=parameters)
    assert load_recipe(path).parameters == parameters
    write_config(path, study, parameters={"weight_decay": 0.0})
    with pytest.raises(BadInput, match="parameters.lambda: missing"):
        load_recipe(path)


def test_glob_of_an_export_directory_yields_only_the_configs(tmp_path):
    for name in "a.yaml", "a.yaml.1.bak", "a/MLmodel", "b.yaml", "b/code/b.py":
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    expected = [tmp_path / "a.yaml", tmp_path / "b.yaml"]
    assert find_configs(sorted(tmp_path.iterdir())) == find_configs([tmp_path]) == expected
    with pytest.raises(BadInput, match="contains no .yaml file"):
        find_configs([tmp_path / "a"])
