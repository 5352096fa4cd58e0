"""The distributions P of the latent points and of the noise."""
