"""The parameter groups that DADA's updates modify, and the number of backbone passes per step."""

from collections import Counter

import pytest
import torch

from fastda.methods import Phase
from fastda.methods.dada import Dada
from fastda.training.synthetic import build_synthetic_engine
from tests.methods.test_method_reference import AUTHORS_CODE, DADA, MODELS, PAPER, SGD


class RecordingDada(Dada):
    """Records the parameter groups that each update modifies."""

    def phases(self):
        def wrap_step(step):
            def recording_step(batch, run):
                for update in step(batch, run):
                    previous_weights = self.get_group_weights()
                    yield update
                    self.changed_groups.append(
                        "".join(k for k, new in self.get_group_weights().items() if not new.equal(previous_weights[k]))
                    )

            return recording_step

        self.changed_groups = []
        return [Phase(phase.share, wrap_step(phase.step)) for phase in super().phases()]

    def get_group_weights(self):
        return {name: torch.cat([p.detach().flatten() for p in group]) for name, group in self.groups().items()}


@pytest.mark.parametrize(("variant", "second_phase_groups"), [(PAPER, ["FD", "G"]), (AUTHORS_CODE, ["GFD", *"GGGG"])])
def test_each_update_modifies_only_its_parameter_groups(variant, second_phase_groups, device):
    engine = build_synthetic_engine(RecordingDada, device, graph=False, **SGD | MODELS["small"] | DADA | variant)
    for _ in range(3):
        engine.step()
    assert engine.method.changed_groups == ["GFD", *second_phase_groups, *second_phase_groups]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (PAPER, {"forward": 3, "input gradient": 1, "weight gradient": 1}),
        (PAPER | {"lambda_svat": 0}, {"forward": 2, "input gradient": 0.5, "weight gradient": 1}),
        (PAPER | {"ssl": False}, {"forward": 1, "weight gradient": 1}),
        (AUTHORS_CODE, {"forward": 7, "input gradient": 1, "weight gradient": 6}),
        ({"source_phase": 0.5}, {"forward": 0.5, "weight gradient": 0.5}),
    ],
)
def test_backbone_pass_count_per_image_matches_settings(options, expected, device):
    options = SGD | MODELS["resnet"] | DADA | {"source_phase": 0} | options
    engine, passes = build_synthetic_engine("dada", device, graph=False, **options), Counter()

    def count_passes(_layer, inputs, output):
        batch_fraction = len(output) / (2 * engine.config.batch_size)
        passes["forward"] += batch_fraction
        if output.requires_grad:
            gradient_type = "input gradient" if inputs[0].requires_grad else "weight gradient"
            output.register_hook(lambda _: passes.update({gradient_type: batch_fraction}))

    next(m for m in engine.method.modules() if isinstance(m, torch.nn.Conv2d)).register_forward_hook(count_passes)
    engine.step()
    assert passes == expected
