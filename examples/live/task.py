"""A task for a model that knows no language: answer with tokens that are in the prompt."""


def reward(record, token_ids, text):
    return sum(token in record["prompt_token_ids"] for token in token_ids) / len(token_ids)
