"""The steps of a round that only a pool with sharing needs: standby, placeholders and their devices."""
