"""Small pieces of wording that every format shares."""


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def extent(steps: int, evaluations: int) -> str:
    return f"{count(steps, 'update')} and {count(evaluations, 'evaluation')}"
