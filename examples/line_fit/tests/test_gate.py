def test_the_loop_is_clean(buglab_gate):
    buglab_gate.assert_clean("train.py")


def test_training_has_not_changed(buglab_gate):
    buglab_gate.assert_matches_baseline("train.py", exact=True)


def test_two_runs_agree():
    """The fixture seeds every run itself, so it would not notice a missing seed."""
    from train import train  # here, so that the tests above need not wait for torch twice

    assert train() == train()
