"""Four workers under faults: counts lost, duplicated, early and out-of-order events, and memory."""


def main(argv: list[str]) -> int:
    # Imported late: each worker's process loads this package, and its memory is measured.
    from . import command

    return command.main(argv)
