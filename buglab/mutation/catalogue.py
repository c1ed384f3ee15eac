"""Every mutant that buglab knows, by name."""

from buglab.mutation.entry import Entry, Group
from buglab.mutation.operators import (
    accumulation,
    attention_masks,
    autocast_scope,
    averaging,
    batch_layout,
    best_state,
    broadcasting,
    clipping,
    conversion,
    dataloader,
    dataset_rows,
    epochs,
    forward_call,
    grad_scaler,
    hyperparameters,
    layers,
    logged_values,
    loss_inputs,
    modes,
    module_registration,
    no_grad,
    resuming,
    retained_losses,
    scheduling,
    seeding,
    zero_grad,
)

_FAMILIES = (
    broadcasting,
    module_registration,
    forward_call,
    dataset_rows,
    dataloader,
    seeding,
    loss_inputs,
    averaging,
    logged_values,
    hyperparameters,
    conversion,
    zero_grad,
    clipping,
    scheduling,
    modes,
    no_grad,
    retained_losses,
    grad_scaler,
    accumulation,
    epochs,
    layers,
    attention_masks,
    batch_layout,
    autocast_scope,
    best_state,
    resuming,
)

CATALOGUE: dict[str, Entry] = {
    e.name: e for group in Group for family in _FAMILIES for e in family.ENTRIES if e.group == group
}
