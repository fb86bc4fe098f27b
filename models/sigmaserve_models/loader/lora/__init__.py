"""Reading LoRAs in every trainer's layout, and merging them into a model."""
