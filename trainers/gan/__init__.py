"""The InfoGAN of DHRL §4.2.1."""
