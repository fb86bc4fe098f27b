"""The parts of `Preconditioner` that stored files depend on."""

from sigmaserve_models.sampling.preconditioning import Consistency, Preconditioner, ShiftGrowth


def test_repr_in_weights_hash_is_stable():
    preconditioner = Preconditioner("flow", 0.5, 80.0, shift_growth=ShiftGrowth(1.0, 2.0), consistency=Consistency())
    assert repr(preconditioner) == (
        "Preconditioner(prediction='flow', sigma_min=0.5, sigma_max=80.0, steps_offset=0, sigma_data=0.5, "
        "flow_shift=1.0, flow_time_scale=1000.0, shift_growth=ShiftGrowth(log_shift=1.0, per_patch=2.0), "
        "flow_terminal=None, consistency=Consistency(timestep_stride=20, timestep_scaling=10.0))"
    )
