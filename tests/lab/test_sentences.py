from buglab.comparison import Cause
from buglab.experiment.verdicts import Verdict
from buglab.lab.results import Change, Experiment, Measures, Observation, Row
from buglab.lab.sentences import final_loss_clause, sentence_of


def observed(seed, loss):
    return Observation(seed, Measures(steps=9, final_loss=loss, weights_digest=str(loss)))


def test_the_sentence_names_the_seed_that_decided_the_verdict():
    row = Row(
        verdict=Verdict.SILENT,
        changes=[Change(3, Cause.LR, "the learning rate", "0.1", "0.2")],
        runs=[observed(2, 0.7), observed(0, 0.5), observed(1, 0.5)],
        reference=observed(2, 0.4),
    )
    assert "On seed 2, the validation loss ends at 0.7 (reference: 0.4)." in sentence_of(
        row, Experiment()
    )


def test_a_mean_of_the_training_loss_is_not_called_its_end():
    clause = final_loss_clause("training loss", observed(0, 0.7).measures, Measures(final_loss=0.4))
    assert clause == "training loss averages 0.7 (reference: 0.4) over the run's last tenth"
