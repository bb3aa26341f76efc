"""How torch's tensors, modules and optimizers become leaves. Imported once a state has any."""
