"""Imports nothing, so a reward worker starts at once."""


def odd_ids(completion_ids):
    return [sum(token % 2 for token in ids) / len(ids) for ids in completion_ids]
