"""The LoRAs and ControlNets that requests name: looking them up, and keeping an immutable copy of each."""
