"""Recurrent layers (Gated DeltaNet, Mamba 2, short convolutions), over prefix trees and over pools of states."""
