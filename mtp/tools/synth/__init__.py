"""Synthetic stand-ins: a real model's shape and cost, with agreement between head and trunk planted in."""
