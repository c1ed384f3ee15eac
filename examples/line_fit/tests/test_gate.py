def test_the_loop_is_clean(buglab_gate):
    buglab_gate.assert_clean("train.py")


def test_training_has_not_changed(buglab_gate):
    buglab_gate.assert_matches_baseline("train.py", exact=True)
