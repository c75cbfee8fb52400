"""Runs recurrent layers (Gated DeltaNet, Mamba 2, short convolutions) over prefix trees and cached states."""
