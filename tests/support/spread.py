"""What every tool gives for a model, to compare one on several devices with a whole one."""

import torch


def logits_of(outputs):
    return getattr(outputs, "logits", outputs)


def metric(outputs, _):
    return logits_of(outputs)[:, -1].log_softmax(1)[:, 3]


def results(heads, model, inputs):
    source, names = inputs | {"input_ids": inputs["input_ids"] // 2}, ["0.1", "1.4", "2.5"]
    found = {"names": torch.tensor(len(heads.names))}
    with torch.no_grad(), heads.record(names, activations=names) as recording:
        found["logits"] = logits_of(model(**inputs))[:, -1]
    found |= {"entropy": recording.summary().entropy, "pattern": recording.pattern("1.4")}
    found["k"] = recording.activation("2.5", "k")[:, -1]
    for site in ("k", "pattern", "out"):
        with torch.no_grad(), heads.ablate(names, "patch", source=source, site=site):
            found[f"ablated {site}"] = logits_of(model(**inputs))[:, -1]
    return found | {
        "scan": heads.scan(length=5).induction,
        "importance": heads.importance(inputs),
        "effects": heads.effects(inputs, source, metric),
        "paths": heads.effects(inputs, source, metric, into=(["2.0", "2.4"], "q")),
        "estimates": heads.effects(inputs, source, metric, site="v", method="gradient"),
        "attribution": heads.logit_attribution(inputs, 3),
    }


def assert_same_results(found, expected):
    for name, x in expected.items():
        rounding = 5e-6  # an effect is a difference of two metrics, each about -5, in float32
        assert (found[name] - x).abs().max() <= 2e-4 * x.abs().max() + rounding, name
