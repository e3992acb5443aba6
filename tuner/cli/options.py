"""The arguments and options that several subcommands have."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

StudyArgument = Annotated[str, Argument(help="A YAML file, or a shipped study's name")]
NameArgument = Annotated[str, Argument(help="A study's name")]
StoreOption = Annotated[
    Path | None,
    Option("--store", help="The store's directory [default: $OOD_TUNER_STORE, or ./ood-runs]"),
]
OverridesOption = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Override a key, as in training.epochs=10"),
]
OutputDirectoryOption = Annotated[Path, Option("--output", "-o", help="The output directory")]
SeedsOption = Annotated[
    int, Option("--seeds", help="The number of seeds, counting up from the search's seed + 1")
]
PointsOption = Annotated[
    int, Option("--points", help="The number of values to sweep, evenly spaced over the range")
]
ValuesOption = Annotated[
    list[str] | None, Option("--value", help="A value to sweep, instead of --points; repeatable")
]
