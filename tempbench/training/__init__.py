"""The one trainer that every architecture uses."""
