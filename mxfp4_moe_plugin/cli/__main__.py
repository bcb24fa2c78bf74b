from mxfp4_moe_plugin.cli import main

if __name__ == "__main__":
    main()
