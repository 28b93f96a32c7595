"""`lw.save` and `lw.load`: safetensors, .npy and .npz, on any file system."""
