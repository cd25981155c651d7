import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics as sk

import flcore
from flcore.engine import metrics
from tests import toys
from tests.comparing import run


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 25), min_size=1, max_size=4), st.integers(2, 5), st.booleans(), st.booleans())
def test_scores_agree_with_scikit_learn(sizes, classes, with_ties, one_class):
    rng = np.random.default_rng([*sizes, classes])
    logits = torch.from_numpy(rng.normal(size=(sum(sizes), classes)) * 3).float()
    logits = logits.round() if with_ties else logits
    labels = torch.from_numpy(rng.integers(0, 1 if one_class else classes, sum(sizes)))
    ours = [
        f(logits, labels, np.array(sizes))
        for f in (metrics.accuracies, metrics.micro_aucs, metrics.losses, metrics.balanced_accuracies)
    ]
    for client, (z, y) in enumerate(zip(logits.split(sizes), labels.split(sizes), strict=True)):
        theirs = [
            sk.accuracy_score(y, z.argmax(1)),
            sk.roc_auc_score(np.eye(classes)[y.numpy()], z.softmax(1), average="micro"),
            sk.log_loss(y, z.double().softmax(1), labels=range(classes)),
            sk.recall_score(y, z.argmax(1), labels=np.unique(y), average="macro"),
        ]
        assert [float(each[client]) for each in ours] == pytest.approx(theirs, rel=1e-5, abs=1e-7)


def test_a_client_without_samples_has_no_score():
    scores = metrics.micro_aucs(torch.eye(2), torch.arange(2), np.array([1, 0, 1]))
    np.testing.assert_array_equal(scores, [1, np.nan, 1])


@pytest.mark.parametrize("algorithm", ["FedAvg", "Local"])
def test_stored_scores_are_those_of_the_saved_models(algorithm, tmp_path):
    data = toys.clients(sizes=(14, 3, 8), labels=[[0, 1, 2], [1], [0, 2]])
    data[0]["test"] = data[0]["train"]
    flags = {"dataset": data, "model": toys.Tiny, "algorithm": algorithm, "global_rounds": 2}
    stored = flcore.load(run(tmp_path, flags, executor="serial", device="cpu").path)
    model, accuracy, auc, loss = toys.Tiny(), [], [], []
    for client, own in enumerate(data):
        model.load_state_dict(stored.weights(client))
        test, train = (
            model(torch.from_numpy(own[split][0])).double().softmax(1).detach() for split in ("test", "train")
        )
        accuracy.append(sk.accuracy_score(own["test"][1], test.argmax(1)))
        auc.append(sk.roc_auc_score(np.eye(3)[own["test"][1]], test, average="micro"))
        loss.append(sk.log_loss(own["train"][1], train, labels=range(3)))
    expected = {
        "rs_test_acc": np.average(accuracy, weights=[14, 6, 6]),
        "rs_test_auc": np.average(auc, weights=[14, 6, 6]),
        "rs_train_loss": np.average(loss, weights=[14, 3, 8]),
        "rs_test_acc_std": np.std(accuracy),
        "rs_test_auc_std": np.std(auc),
    }
    assert dict(stored.history.iloc[-1][list(expected)]) == pytest.approx(expected, rel=1e-5)
    assert list(stored.clients["train_samples"]) == [14, 3, 8]
