"""The variational ladder autoencoder of DHRL §4.2.2."""
