"""All that is specific to diffusers, transformers, peft and the quantizers, and all patching."""
