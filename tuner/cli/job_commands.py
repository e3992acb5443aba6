"""`submit`, `logs` and `stop`, which manage jobs on a Ray cluster."""

from typing import Annotated, Any

from typer import Argument, Option

from tuner.cli.options import OverridesOption, PointsOption, SeedsOption, ValuesOption
from tuner.cli.suggestions import print_next_commands
from tuner.errors import BadInput
from tuner.redaction import redact_secrets

AddressOption = Annotated[
    str | None,
    Option(help="Ray's dashboard [default: $RAY_API_SERVER_ADDRESS, or 127.0.0.1:8265]"),
]
JobArgument = Annotated[str | None, Argument(help="A study's name, or a job's id")]


def submit_job(
    command: Annotated[
        list[str],
        Argument(help="STUDY, or: train CONFIG..., or: sweep NAME OBJECTIVE PARAMETER"),
    ],
    address: AddressOption = None,
    overrides: OverridesOption = None,
    seeds: SeedsOption = 3,
    points: PointsOption = 7,
    values: ValuesOption = None,
    store: Annotated[
        str | None,
        Option(help="The store on the head node [default: its $OOD_TUNER_STORE, or ~/ood-runs]"),
    ] = None,
) -> None:
    """Run a search, final training or a sweep as a job on a Ray cluster."""
    from tuner import api
    from tuner.terminal import Display

    options: dict[str, Any] = {"address": address, "store": store, "watcher": Display()}
    match command:
        case ["train", *configs] if configs:
            job = api.submit_train(configs, seeds, overrides or (), **options)
        case ["sweep", name, objective, parameter] if not overrides:
            options |= {"points": points, "seeds": seeds, "values": values or ()}
            job = api.submit_sweep(name, objective, parameter, **options)
        case [study] | ["search", study]:
            job = api.submit(study, overrides or (), **options)
        case _:
            raise BadInput(
                "write 'submit STUDY', 'submit train CONFIG…' or "
                "'submit sweep NAME OBJECTIVE PARAMETER'. A sweep takes no --set."
            )
    print(f"Job {job.id}: {job.state}. It continues if this machine disconnects.")
    address_arguments = ["--address", redact_secrets(address)] if address else []
    print_next_commands(
        ["logs", job.study, "--follow", *address_arguments],
        ["stop", job.study, *address_arguments],
    )


def show_logs(
    name: JobArgument = None,
    follow: Annotated[bool, Option("--follow", "-f", help="Stream until the job ends")] = False,
    address: AddressOption = None,
) -> None:
    """Show the output of the running job, or else of the latest."""
    from tuner import api

    for chunk in api.logs(name, follow=follow, address=address):
        print(chunk, end="", flush=True)


def stop_job(name: JobArgument = None, address: AddressOption = None) -> None:
    """Interrupt a job. Submitting it again resumes it."""
    from tuner import api

    stopped_jobs = api.stop(name, address=address)
    for job in stopped_jobs:
        print(f"Job {job.id}: {job.state}. Submit it again to resume.")
    if not stopped_jobs:
        print("Nothing was running.")
