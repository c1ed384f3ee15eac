from train import train


def test_the_loss_goes_down():
    losses = train()
    assert losses[-1] < losses[0]
