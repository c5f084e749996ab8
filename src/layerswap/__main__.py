from layerswap.cli import main

main()
