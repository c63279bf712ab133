"""Methods as users wrote them against the first release. They must go on working unchanged, so never edit them."""

import torch
from torch import nn

import driftwise
from driftwise.core import BatchStatistics, Memory, Network, Optimizer, TrainingSettings, captured, update_teacher
from driftwise.methods import BN1


class MeanTeacher(driftwise.Adapter):
    Settings = TrainingSettings
    uses_source = True

    def build(self, model):
        self.learner, self.slow = Network(model, BatchStatistics), Network(model, BatchStatistics)
        self.descent = Optimizer(self.learner.trainable(affine_only=True), self.settings)
        self.exemplars = Memory(self.intake, self.random)
        return self.slow

    def allocate(self, shapes):
        self.offset = nn.Buffer(shapes.zeros(shapes.classes))

    def prepare(self, source):
        self.exemplars.fill(source, 10)

    @captured
    def step(self, x):
        images, labels = self.exemplars.draw(x)
        self.descent.minimize(nn.functional.cross_entropy(self.learner(images, "aside"), labels))
        update_teacher(self.slow, self.learner, 0.5)
        logits = self.slow(x)
        self.offset.lerp_(logits.mean(0), 0.1)
        return logits - self.offset


class EditsItsHead(BN1):
    """Writes to weights that it never asked to train."""

    @captured
    def step(self, x):
        with torch.no_grad():
            logits = self.network(x)
            self.network.model.fc.bias.sub_(0.1 * logits.softmax(1).mean(0))
        return logits
