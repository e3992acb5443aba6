"""Small recipes, and trainers as members of a trial group."""

import objectives
from tuner.config import plugins
from tuner.config.loader import load_study
from tuner.data.loaders import DeviceData
from tuner.data.splits import prepare_data
from tuner.training.step import StepMode
from tuner.training.trainer import Trainer

ALL_OBJECTIVES = list(objectives.get_builtin_objectives())
CAPTURABLE_OBJECTIVES = [
    name for name, each in objectives.get_builtin_objectives().items() if each.compiles
]
# Where the published values are for a far longer run, or would make a test slow.
SMALL_VALUES = {
    "jem": {"lr": 3e-3, "steps": 5, "buffer": 200},
    "swag": {"samples": 4},
    "logitnorm": {"tau": 0.2},
    "dal": {"step_size": 0.1},
    "energy": {"lambda": 0.01, "m_in": -10},
    "contrank": {"gamma": -0.5, "lambda1": 0.02, "lambda2": 0.1},
}


def register_objective(objective):
    """Make a subclass of ContReg available as a user's objective, and return its name."""
    name = objective.__name__.lower()
    plugins.PLUGINS[name] = plugins.ObjectivePlugin(objective, {})
    return name


def create_recipe_and_data(
    workspace, name, device, dropout=0.2, model="wrn-10-1", epochs=3, **changes
):
    builtin_name = name if name in ALL_OBJECTIVES else "contreg"
    path = workspace.write_study(
        data={"label_embeddings": [str(workspace.data_directory / "words-0.npy")]},
        model={"name": model, "dropout": dropout},
        training={"epochs": epochs, "lr": 0.02, "crop": True, "mirror": True},
        objectives={builtin_name: SMALL_VALUES.get(name, {})},
        **changes,
    )
    study = load_study(path)
    recipe = study.create_recipe(builtin_name, study.get_published_values(builtin_name))
    return recipe.model_copy(update={"objective": name}), DeviceData(prepare_data(study)[0], device)


class TrainerMember:
    def __init__(self, recipe, data, mode=None, trial_limit=8):
        self.recipe, self.data, self.trial_limit = recipe, data, trial_limit
        self.mode = mode or StepMode()
        self.history, self.error = [], None

    @property
    def losses(self):
        return [epoch.loss for epoch in self.history]

    def iterate(self, stream, clock):
        trainer = Trainer(self.recipe, self.data, stream=stream, clock=clock)
        trainer.step.mode = self.mode
        while not trainer.is_finished:
            yield from trainer.iterate_epoch()
        self.history = trainer.history

    def switch_to_eager(self, error):
        return False

    def handle_error(self, error):
        self.error = error


def run_group(group, members):
    for member in members:
        group.add(member)
    while group.members:
        group.advance()
