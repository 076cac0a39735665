import pytest
import torch
import torch.nn.functional as F
from kit import BAD, INF, NAN, Toy, batches, fit, fp16, loader, marked_line, put, trainer
from lightning.pytorch.callbacks import EarlyStopping
from torch import nn
from torchmetrics import MeanSquaredError

from lightning_nanwatch import NanDetector, NanWatch

negative_label = put(-1.0, into="y")


class Evaluated(Toy):
    def score(self, batch):
        return F.mse_loss(self.body(batch[0]), batch[1].log())  # here

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.score(batch))

    def test_step(self, batch, batch_idx):
        return {"loss": self.score(batch)}

    def predict_step(self, batch, batch_idx):
        return {"scores": [self.score(batch)]}


@pytest.mark.parametrize("stage", ["validate", "test", "predict"])
def test_every_stage_is_reported_and_never_stopped(stage):
    getattr(trainer(detector := NanDetector()), stage)(Evaluated(), loader(batches(negative_label, bad=[BAD, 6])))
    (incident,) = detector.incidents
    assert (incident.stage, incident.batch_idx, incident.count, incident.outcome) == (stage, BAD, 2, "reported")
    assert (incident.op, incident.line, incident.samples) == ("log", marked_line(Evaluated), (2,))


def test_sanity_check_and_dataloader_are_named():
    made = trainer(watch := NanWatch(), num_sanity_val_steps=2)
    made.fit(Evaluated(), loader(batches()), [loader(batches()), loader(batches(negative_label, bad=[1]))])
    assert [(each.stage, each.step, each.dataloader_idx, each.batch_idx) for each in watch.incidents] == [
        ("sanity_check", 0, 1, 1),
        ("validate", 8, 1, 1),
    ]


def test_the_spelling_and_wider_dtypes_work_in_inference_mode():
    model = Evaluated()
    model.body[1] = nn.ReLU()
    model.body[0].weight.data.fill_(1)
    trainer(detector := NanDetector(), **fp16()).validate(model, loader(batches(put(4e4, at=2))))
    (incident,) = detector.incidents
    assert (incident.module, incident.op, incident.finite_in) == ("body.0", "linear", ("bfloat16", "float32"))


@pytest.mark.parametrize(("monitored", "incidents"), [(True, 1), (False, 0)])
def test_other_values_are_watched_only_if_something_monitors_them(monitored, incidents):
    class Scored(Toy):
        def validation_step(self, batch, batch_idx):
            self.log("dice", batch[1].log().mean())

    stopping = [EarlyStopping("dice", check_finite=False)] * monitored
    fit(Scored(), batches(), watch := NanWatch(), *stopping, validation=batches(negative_label))
    assert len(watch.incidents) == incidents


@pytest.mark.parametrize(
    ("name", "beside", "is_watched"),
    [
        ("val_mse", "val_acc", True),
        ("Valid/NLL", "val_acc", True),
        ("val", "val_acc", True),
        ("val_mse_class3", "val_acc", False),
        ("val_mse", "val_loss", False),
    ],
)
def test_a_loss_under_another_name_is_watched_where_nothing_is_called_one(name, beside, is_watched):
    class Scored(Evaluated):
        def validation_step(self, batch, batch_idx):
            self.log_dict({name: self.score(batch), beside: 1.0})

    trainer(watch := NanWatch()).validate(Scored(), loader(batches(negative_label)), verbose=False)
    assert [(each.op, each.batch_idx) for each in watch.incidents] == [("log", BAD)] * is_watched
    assert watch.summary.status == ("suspect" if is_watched else "healthy")


def test_a_loss_under_another_name_is_watched_at_the_end_of_each_dataloader():
    class Scored(Toy):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.log("val_mse", 3e38 * dataloader_idx, reduce_fx="sum", batch_size=1)

    trainer(watch := NanWatch()).validate(Scored(), [loader(batches()), loader(batches())], verbose=False)
    assert watch.summary.reasons == ("In the last validation, val_mse/dataloader_idx_1 was not finite.",)


def test_a_logged_metric_is_traced_and_its_result_is_not_changed():
    class Measured(Toy):
        def validation_step(self, batch, batch_idx):
            self.error.update(self.body(batch[0]), batch[1].log())
            self.counts.append(batch_idx)
            self.log("val_loss", self.error)

    model = Measured(error=MeanSquaredError, counts=list)
    (result,) = trainer(watch := NanWatch()).validate(model, loader(batches(negative_label)), verbose=False)
    assert [(each.op, each.batch_idx, each.count) for each in watch.incidents] == [("log", BAD, 1)]
    assert result["val_loss"] != result["val_loss"]
    assert model.counts == list(range(8))


def test_a_value_computed_at_the_end_of_the_epoch_is_reported_as_unknown():
    class Late(Toy):
        def validation_step(self, batch, batch_idx):
            pass

        def on_validation_epoch_end(self):
            self.log("val_loss", NAN)

    fit(Late(), batches(), watch := NanWatch(), validation=batches())
    assert [(each.phase, each.symptom) for each in watch.incidents] == [("unknown", "NaN val_loss")]


def test_log_probabilities_of_minus_infinity_are_fine_predictions():
    class Masked(Toy):
        def predict_step(self, batch, batch_idx):
            return self.body(batch[0]).masked_fill(batch[0] > 1, -INF)

    trainer(watch := NanWatch()).predict(Masked(), loader(batches()))
    assert not watch.incidents


def test_a_fault_of_the_fused_attention_path_is_reproduced():
    class Attending(Toy):
        def validation_step(self, batch, batch_idx):
            x = torch.cat([batch[0], batch[0][:, :1]], 1).expand(2, 6, 4)
            padding = (batch[1][2, 1] < 0).expand(2, 6)
            return self.attention(x, x, x, key_padding_mask=padding, need_weights=False)[0].mean()

    model = Attending(attention=lambda: nn.MultiheadAttention(4, 2, batch_first=True))
    trainer(watch := NanWatch()).validate(model, loader(batches(negative_label)))
    assert [(each.phase, each.module, each.kind) for each in watch.incidents] == [
        ("forward", "attention", "masked_softmax")
    ]
