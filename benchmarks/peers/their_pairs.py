"""sentence-transformers learns from pairs, with the loss and the optimizer of its trainer."""

import json
from pathlib import Path

import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss


class Learner:
    def __init__(self, name, rate):
        self.model = SentenceTransformer(name, device="cpu").train()
        self.loss = MultipleNegativesRankingLoss(self.model)
        weights = self.model.parameters()
        self.optimizer = torch.optim.AdamW(weights, rate, weight_decay=0.0, fused=True)

    def features(self, pairs):
        return [self.model.preprocess(list(column)) for column in zip(*pairs, strict=True)]

    def step(self, features):
        self.loss([dict(column) for column in features], None).backward()
        torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()


def pairs(job):
    learner = Learner(job.name, job.rate)
    works = json.loads(Path(job.folder, "requests").read_text())
    features = {work: list(map(learner.features, batches)) for work, batches in works.items()}
    return lambda work: list(map(learner.step, features[work]))


if __name__ == "__main__":
    from protocol import serve

    serve(pairs=pairs)
