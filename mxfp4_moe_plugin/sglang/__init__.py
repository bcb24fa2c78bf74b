"""The SGLang adapter: registration, config and MoE method."""
