import json


def test_a_share_too_small_for_a_short_text_is_of_the_default_length(command, folder):
    line = ["generate", folder, "-p", "Hello", "--max-new-tokens", 2, "--json"]
    status, output, errors = command(*line, "--budget", "10%")
    assert (status, "the budget is 10% of 2048" in errors) == (0, True)
    assert json.loads(output) == json.loads(command(*line)[1])
