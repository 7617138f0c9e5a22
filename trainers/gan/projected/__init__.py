"""An InfoGAN for small collections, after Projected GAN (Sauer et al. 2021)."""
